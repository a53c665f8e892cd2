# The cache runs on the node's network, where a pod selector does not match it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: egressgate-to-node-local-dns
  namespace: egressgate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: egressgate}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 169.254.20.10/32}   # the cache's own address
        - ipBlock: {cidr: 10.96.0.10/32}      # the kube-dns Service's, which it takes over unless kube-proxy uses IPVS
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
