# A sandbox, to copy. This one fails unless the proxy answers and the API server does not.
apiVersion: v1
kind: Pod
metadata:
  name: example
  namespace: egressgate-sandboxes
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 1800
  serviceAccountName: sandbox
  automountServiceAccountToken: false
  enableServiceLinks: false

  # No resolver listens there, so a lookup fails at once instead of timing out.
  dnsPolicy: None
  dnsConfig:
    nameservers: [127.0.0.1]
  hostAliases:
    - ip: 10.96.0.31                   # kustomize replaces it with the address in cluster.yaml
      hostnames: [egressgate]

  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}

  # It trades the service account's token for a proxy token, and keeps that alive. The agent never sees the first.
  initContainers:
    - name: identity
      image: egressgate
      restartPolicy: Always
      args: [token, exchange, --renew, --jwt-file, /platform/token, --env-file, /identity/proxy.env]
      env:
        - {name: HTTPS_PROXY, value: "http://egressgate:3128"}
      startupProbe:
        exec: {command: [test, -f, /identity/proxy.env]}
        periodSeconds: 1
        failureThreshold: 120
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: platform, mountPath: /platform, readOnly: true}
        - {name: identity, mountPath: /identity}

  containers:
    - name: agent
      image: egressgate                # any image with a shell and Python would do
      command: [sh, -c, '. "$0" && exec "$@"', /identity/proxy.env]   # that file sets HTTPS_PROXY and its like
      args:
        - python
        - -c
        - |
          import os, socket, sys, time, urllib.request

          for attempt in range(60):    # the proxy may still be starting
              try:
                  urllib.request.urlopen("https://unlisted.example/", timeout=2)
              except OSError as error:
                  if "egressgate refused" in str(error):
                      print("The proxy answers:", error.reason)
                      break
              time.sleep(2)
          else:
              sys.exit("NO REFUSAL: the proxy cannot be reached, or is in report mode.")

          try:
              socket.create_connection((os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]), 3)
          except OSError:
              print("The API server does not.")
          else:
              sys.exit("NOT CONTAINED: the API server answers. Does the network plugin enforce NetworkPolicies?")
      env:
        - {name: NODE_USE_ENV_PROXY, value: "1"}
        - {name: HOME, value: /home/sandbox}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: identity, mountPath: /identity, readOnly: true}
        - {name: home, mountPath: /home/sandbox}
        - {name: tmp, mountPath: /tmp}

  volumes:
    - name: platform
      projected:
        sources:
          - serviceAccountToken: {path: token, audience: egressgate, expirationSeconds: 600}
    - name: identity
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
    - name: home
      emptyDir: {sizeLimit: 1Gi}
    - name: tmp
      emptyDir: {sizeLimit: 1Gi}
