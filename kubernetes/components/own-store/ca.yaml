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
          env:
            - {name: EGRESSGATE_STORE_CA, value: /store/ca.pem}
          volumeMounts:
            - {name: store, mountPath: /store, readOnly: true}
      volumes:
        - name: store
          secret:
            secretName: egressgate-store
            items:
              - {key: ca.pem, path: ca.pem}
