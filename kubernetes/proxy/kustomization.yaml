apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: egressgate
resources:
  - namespace.yaml
  - replicas.yaml
  - scaling.yaml
  - services.yaml
  - network.yaml
