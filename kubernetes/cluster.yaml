# What depends on your cluster's Service range: kubectl get servicecidr. These values fit kubeadm and kind.
apiVersion: v1
kind: Service
metadata:
  name: egressgate
  namespace: egressgate
spec:
  clusterIP: 10.96.0.31                # a free address near the start of the range, which is allocated last
---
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
            # Never dialled, whatever the policy says. The API server's Service is in it.
            # Do not add the pod range: the admin port would then refuse the kubelet's probes and Prometheus.
            - {name: EGRESSGATE_SANDBOX_SUBNET, value: 10.96.0.0/12}
