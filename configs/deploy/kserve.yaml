# An InferenceService selects it with `runtime: opserve`. See docs/kubernetes.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: opserve
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    - name: onnx
      version: "1"
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: opserve
      args:
        - serve
        - --model=/mnt/models
        - "--name={{.Name}}"
        - --port=8080
        - --grpc-port=9000
        - --log-format=json
        # KServe's gateway checks callers, and sends here only the host names that it made for this service.
        - --no-auth
        - "--allowed-host=*"
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
