# Each replica has a volume that outlives its pod, so that no audit record goes with one.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: egressgate
  labels: {app.kubernetes.io/name: egressgate}
spec:
  # No `replicas`: each apply would undo the autoscaler's work.
  selector:
    matchLabels: {app.kubernetes.io/name: egressgate}
  serviceName: egressgate-admin
  podManagementPolicy: Parallel        # an update still replaces one at a time
  template:
    metadata:
      labels: {app.kubernetes.io/name: egressgate}
    spec:
      serviceAccountName: egressgate
      automountServiceAccountToken: false
      enableServiceLinks: false        # they would be EGRESSGATE_* variables, like the settings
      terminationGracePeriodSeconds: 135   # the drain's delay and timeout, and time to complete the record
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: egressgate}
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: egressgate}

      containers:
        - name: proxy
          image: egressgate
          args: [serve]
          env:
            - {name: EGRESSGATE_POLICY, value: /policy/egress.yaml}
            - {name: EGRESSGATE_ISSUERS, value: /policy/issuers.yaml}
            - {name: EGRESSGATE_LISTEN, value: "0.0.0.0:3128"}
            - {name: EGRESSGATE_ADMIN, value: "0.0.0.0:9128"}
            - {name: EGRESSGATE_STATE_DIR, value: /state}

            # What makes the replicas one proxy.
            - {name: EGRESSGATE_ADMIN_TOKEN_FILE, value: /secrets/admin-token}
            - {name: EGRESSGATE_CA_KEY_FILE, value: /secrets/ca.key}
            - name: EGRESSGATE_STORE
              valueFrom:
                secretKeyRef: {name: egressgate-store, key: url}

            # Each keeps its own audit chain, which the next pod of its name carries on.
            - name: EGRESSGATE_INSTANCE
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: EGRESSGATE_AUDIT_STDOUT, value: "true"}
            - {name: EGRESSGATE_AUDIT_MAX_SIZE, value: 100MiB}   # with less log, busy clients are slowed sooner
            - {name: EGRESSGATE_AUDIT_KEEP, value: "10"}

            # Nodes send a pod new connections for a moment after its SIGTERM.
            - {name: EGRESSGATE_DRAIN_DELAY, value: 5s}
            - {name: EGRESSGATE_DRAIN_TIMEOUT, value: 2m}
          ports:
            - {name: proxy, containerPort: 3128}
            - {name: admin, containerPort: 9128}

          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:               # patient, since a restart cuts every tunnel
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6

          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}      # none on CPU: throttling would stall every connection at once
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The folder, with no subPath: the kubelet never updates a file that is mounted alone.
            - {name: policy, mountPath: /policy, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /state}

      volumes:
        - name: policy
          configMap: {name: egressgate-policy}
        - name: secrets
          secret: {secretName: egressgate, defaultMode: 0440}   # the proxy refuses a key that anyone can read

  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 3Gi}     # twice the audit files and their index
