# Proxies in front of servers, which scale apart. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - proxy.yaml
  - server.yaml
labels:
  - pairs: {app.kubernetes.io/name: opserve}
    includeSelectors: true
images:
  - name: opserve
    newName: registry.example.com/opserve
    newTag: 0.1.0
# Its name holds a hash of the file, so an edit rolls the servers.
configMapGenerator:
  - name: opserve-models
    files: [models.yaml]
