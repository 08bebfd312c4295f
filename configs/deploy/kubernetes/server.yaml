apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve-server
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
    spec:
      # Kubernetes would set OPSERVE_PORT to the Service's URL, and opserve would read it as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The sleep before the stop, then --drain-timeout-s, then time to exit.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: opserve
          args:
            - serve
            - --no-proxy
            - --config=/mnt/config/models.yaml
            - --state-dir=/mnt/state
            - --metrics-port=9294
            # For a scraper that calls the metrics port by the Service's name.
            - "--allowed-host=opserve-server,*.svc,*.svc.cluster.local"
            - --drain-timeout-s=30
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 9293}
            - {name: metrics, containerPort: 9294}
          # The port opens before the models load, so no probe bounds how long they take.
          startupProbe:
            grpc: {port: 9293, service: health/live}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 9293}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 9293, service: health/live}
            timeoutSeconds: 5
            failureThreshold: 6
          # Proxies call this pod for as long as DNS has its address, and CoreDNS often keeps one for 30 s.
          lifecycle:
            preStop:
              sleep: {seconds: 35}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            # opserve takes its count of threads from the CPU limit.
            limits: {cpu: "2", memory: 2Gi}
          env:
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: opserve, key: api-key}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: state, mountPath: /mnt/state}
      volumes:
        # Holds downloads, and a private copy of each loaded model.
        - {name: tmp, emptyDir: {}}
        # Holds the labels of versions. To use rollouts, give all the pods one ReadWriteMany claim here.
        - {name: state, emptyDir: {}}
        - name: config
          configMap: {name: opserve-models}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve-server
spec:
  # Headless: the name has an address for each ready pod, and the proxies spread requests over them.
  clusterIP: None
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: grpc, port: 9293, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 9294, targetPort: metrics}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: opserve-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: opserve-server}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: opserve-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: server}
