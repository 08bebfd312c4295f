apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve-proxy
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: proxy}
    spec:
      # Kubernetes would set OPSERVE_PORT to the Service's URL, and opserve would read it as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The sleep before the stop, then --drain-timeout-s, then time to exit.
      terminationGracePeriodSeconds: 55
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: opserve
          args:
            - proxy
            - --upstream=opserve-server:9293
            # The Service's names. Add those of your Ingress. Probes use the pod's address, which needs no entry.
            - "--allowed-host=opserve,*.svc,*.svc.cluster.local"
            - --proxy-processes=2
            - --drain-timeout-s=30
            - --log-format=json
          ports:
            - {name: http, containerPort: 9292}
          # A new proxy must reach a server. After that it stays in service, to say why a call failed.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 6
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          # Connections still arrive until every node has dropped this pod from the Service.
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "2", memory: 512Mi}
            # Each process may hold 512 MiB of request bodies, and their tensors.
            limits: {memory: 3Gi}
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
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: {app.kubernetes.io/component: proxy}
  ports:
    - {name: http, port: 9292, targetPort: http, appProtocol: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: opserve-proxy
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: opserve-proxy}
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
  name: opserve-proxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: proxy}
