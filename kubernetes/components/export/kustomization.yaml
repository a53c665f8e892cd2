# Export of the audit log, and the webhook. The Secret egressgate-export holds their variables: see docs/audit.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network.yaml
patches:
  - path: variables.yaml
