# Stands in for KServe's own definition, with the fields that we use. The test checks containers as a Pod's.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servingruntimes.serving.kserve.io
spec:
  group: serving.kserve.io
  names: {kind: ServingRuntime, plural: servingruntimes}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [containers]
              properties:
                annotations: {type: object, additionalProperties: {type: string}}
                protocolVersions: {type: array, items: {type: string, enum: [v1, v2, grpc-v1, grpc-v2]}}
                supportedModelFormats:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties: {name: {type: string}, version: {type: string}}
                containers: {type: array, items: {type: object, x-kubernetes-preserve-unknown-fields: true}}
