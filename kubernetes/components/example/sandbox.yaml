# A sandbox, to copy. Keep both of its initContainers, and replace the agent, which only shows that the proxy answers.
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

    # The pod's network works by now, since it has reached the proxy. So if the API server, which is always there, is
    # out of reach, the NetworkPolicy is in force. Until it is, the agent does not start.
    - name: fence
      image: egressgate
      command:
        - python
        - -c
        - |
          import os, socket, sys, time

          server = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
          failures = 0
          for attempt in range(30):    # some plugins apply their policies a moment after the pod has started
              try:
                  socket.create_connection(server, 2).close()
                  failures = 0
              except OSError:
                  failures += 1
              if failures == 3:
                  print("The API server is out of reach.")
                  sys.exit()
              time.sleep(0.5)
          sys.exit("NOT CONTAINED: the API server answers. Does the network plugin enforce NetworkPolicies?")
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 64Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}

  containers:
    - name: agent
      image: egressgate                # any image with a shell and Python would do
      command: [sh, -c, '. "$0" && exec "$@"', /identity/proxy.env]   # that file sets HTTPS_PROXY and its like
      args:
        - python
        - -c
        - |
          import sys, time, urllib.request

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
