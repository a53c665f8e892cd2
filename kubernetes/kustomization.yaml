# kubectl apply --kustomize kubernetes
# docs/operations.md says what to set first: the image below, cluster.yaml, egress.yaml, issuers.yaml and two Secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - proxy
  - sandboxes

components:
  - components/valkey                  # or components/own-store
  # - components/node-local-dns        # if the cluster has NodeLocal DNSCache
  # - components/monitoring            # needs the Prometheus operator
  # - components/export                # the audit log over OTLP, and the webhook: see docs/audit.md
  # - components/example               # a sandbox that checks its own fence

images:
  - name: egressgate
    newName: registry.corp.example/egressgate
    newTag: 0.3.0

patches:
  - path: cluster.yaml

configMapGenerator:
  - name: egressgate-policy
    namespace: egressgate
    files: [egress.yaml, issuers.yaml, cluster-keys.json]   # and whatever the policy includes
    options:
      disableNameSuffixHash: true      # a new name would replace the pods, where a reload is enough

# Sandboxes have no DNS, so the proxy's address goes into their hosts file.
replacements:
  - source: {kind: Service, name: egressgate, fieldPath: spec.clusterIP}
    targets:
      - select: {kind: Pod, namespace: egressgate-sandboxes}
        fieldPaths: [spec.hostAliases.0.ip]
