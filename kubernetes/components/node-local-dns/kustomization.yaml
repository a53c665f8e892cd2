# For clusters with NodeLocal DNSCache. Check the two addresses in network.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - network.yaml
