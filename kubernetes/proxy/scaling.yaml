apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: egressgate
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: egressgate}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
  behavior:
    scaleDown:                         # slowly, since a replica that leaves cuts what outlasts its drain
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: egressgate
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: egressgate}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
