# Pods in the namespace of sandboxes may trade their service account's token for a proxy token.
issuers:
  - issuer: https://kubernetes.default.svc.cluster.local   # kubectl get --raw /.well-known/openid-configuration
    keys_file: cluster-keys.json       # kubectl get --raw /openid/v1/jwks. Remove this line if the issuer is public
    audience: egressgate
    claims: {kubernetes.io/namespace: egressgate-sandboxes}
    agent: "{kubernetes.io/serviceaccount/name}.{kubernetes.io/pod/name}"
