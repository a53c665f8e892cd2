apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: egressgate
  namespace: egressgate
spec:
  template:
    spec:
      containers:
        - name: proxy
          envFrom:
            - secretRef: {name: egressgate-export}
          env:
            # Every replica must sign with the same key. It is read only if a webhook is set.
            - {name: EGRESSGATE_WEBHOOK_KEY_FILE, value: /secrets/webhook.key}
