# Do not edit: generate-alerts makes this from compose/monitoring/alerts.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: egressgate
  namespace: egressgate
spec:
  groups:
    - name: egressgate
      rules:
        - alert: EgressProxyDown
          expr: up{job="egressgate"} == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "The proxy {{ $labels.instance }} does not answer."
            description: Its sandboxes have no way out. Read its log.

        - alert: EgressProxyMissing
          expr: absent(up{job="egressgate"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: Prometheus knows of no proxy.
            description: None runs, or none is scraped as the job "egressgate". No other alert can fire.

        - alert: EgressAuditDiskNearlyFull
          expr: |
            egress_audit_disk_free_bytes{job="egressgate"} / egress_audit_disk_size_bytes{job="egressgate"} < 0.1
            and egress_audit_disk_free_bytes{job="egressgate"} < 10 * 2^30
          for: 2m
          labels: {severity: warning}
          annotations:
            summary: "The audit disk of {{ $labels.instance }} has {{ $value | humanizePercentage }} left."
            description: When it is full, all new traffic is refused. Make room, or lower --audit-keep.

        - alert: EgressAuditWriteFailed
          expr: |
            increase(egress_audit_write_failures_total{job="egressgate"}[10m]) > 0
            or (
              egress_audit_write_failures_total{job="egressgate"} > 0
              and time() - process_start_time_seconds{job="egressgate"} < 600
            )
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} could not write its audit log."
            description: It refuses all new traffic until it can. Its own log names the cause.

        - alert: EgressExportFailing
          expr: egress_export_ok{job="egressgate"} == 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} cannot export its records to {{ $labels.sink }}."
            description: They wait in the audit log until rotation removes them. The proxy's own log names the cause.

        - alert: EgressExportLostRecords
          expr: |
            increase(egress_export_lost_records_total{job="egressgate"}[10m]) > 0
            or (
              egress_export_lost_records_total{job="egressgate"} > 0
              and on (job, instance) time() - process_start_time_seconds{job="egressgate"} < 600
            )
          labels: {severity: warning}
          annotations:
            summary: "Some records of {{ $labels.instance }} will never reach {{ $labels.sink }}."
            description: The proxy's own log says which, and why.

        - alert: EgressStoreFailing
          expr: egress_store_ok{job="egressgate"} == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.instance }} cannot reach or write its store."
            description: Tokens, approvals, budgets and halts depend on it. The proxy's own log names the cause.

        - alert: EgressMetadataAttempt
          expr: |
            increase(egress_metadata_attempts_total{job="egressgate"}[10m]) > 0
            or (
              egress_metadata_attempts_total{job="egressgate"} > 0
              and time() - process_start_time_seconds{job="egressgate"} < 600
            )
          labels: {severity: critical}
          annotations:
            summary: "A client of {{ $labels.instance }} tried to reach a cloud metadata service."
            description: It was refused. Find the agent with `egressgate audit tail --verdict deny`.

        - alert: EgressSecretDetected
          expr: |
            increase(egress_secret_attempts_total{job="egressgate"}[10m]) > 0
            or (
              egress_secret_attempts_total{job="egressgate"} > 0
              and time() - process_start_time_seconds{job="egressgate"} < 600
            )
          labels: {severity: critical}
          annotations:
            summary: "A client of {{ $labels.instance }} tried to send a secret."
            description: Find the agent with `egressgate audit tail --reason secret_detected`.

        - alert: EgressRefusalSpike
          expr: |
            rate(egress_refusals_total{job="egressgate"}[5m]) > 1
            unless
            rate(egress_refusals_total{job="egressgate"}[5m])
              <= 5 * rate(egress_refusals_total{job="egressgate"}[1h] offset 5m)
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} refuses far more than in the hour before."
            description: An agent is probing, or has lost a rule that it needs. See `egressgate audit tail --verdict deny`.

        - alert: EgressTeamRefusalBurst
          expr: |
            sum by (job, team) (increase(egress_team_refusals_total{job="egressgate"}[5m])) > 50
            unless
            sum by (job, team) (rate(egress_team_refusals_total{job="egressgate"}[5m]))
              <= 5 * sum by (job, team) (rate(egress_team_refusals_total{job="egressgate"}[1h] offset 5m))
          labels: {severity: warning}
          annotations:
            summary: "Agents of team {{ $labels.team }} are refused far more than in the hour before."
            description: >-
              An agent is probing, or has lost a rule that it needs.
              See `egressgate audit report --since 15m --team {{ $labels.team }}`.

        - alert: EgressUploadSpike
          expr: |
            increase(egress_upload_bytes_total{job="egressgate"}[5m]) > 100 * 2^20
            unless
            rate(egress_upload_bytes_total{job="egressgate"}[5m])
              <= 5 * rate(egress_upload_bytes_total{job="egressgate"}[1h] offset 5m)
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "Clients of {{ $labels.instance }} upload far more than in the hour before."
            description: Data may be leaving through an allowed host. The dashboard shows the rule; `egressgate halt` stops it.

        - alert: EgressPolicyReloadFailed
          expr: egress_policy_stale{job="egressgate"} == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} rejected its policy, and enforces an older one."
            description: A new deny is not in force, and a restart would fail. Run `egressgate check`.

        - alert: EgressTeamFileRejected
          expr: egress_team_stale{job="egressgate"} == 1
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.instance }} rejected the file of team {{ $labels.team }}."
            description: >-
              The team keeps its last good rules. With none, as after a restart, its agents are refused.
              Run `egressgate check --team {{ $labels.team }}`.

        - alert: EgressRuleExpiring
          expr: min by (job, rule) (egress_policy_rule_expiry_timestamp_seconds{job="egressgate"}) - time() < 7 * 86400
          labels: {severity: warning}
          annotations:
            summary: "The rule {{ $labels.rule }} expires in {{ $value | humanizeDuration }}."
            description: Then its traffic is refused. Extend its `expires`, or let it go.

        # A kind of drift has no series until it happens. A new one has fewer samples than a series that is always there.
        - alert: EgressFirewallDrift
          expr: |
            increase(egress_firewall_drift_total{job="egressgate"}[10m]) > 0
            or (
              count_over_time(egress_firewall_drift_total{job="egressgate"}[10m])
                < ignoring (bridge, kind) group_left count_over_time(egress_open_connections{job="egressgate"}[10m])
              and egress_firewall_drift_total{job="egressgate"}
            )
            or (
              egress_firewall_drift_total{job="egressgate"} > 0
              and ignoring (bridge, kind) time() - process_start_time_seconds{job="egressgate"} < 600
            )
          labels: {severity: warning}
          annotations:
            summary: "The guard of {{ $labels.bridge }} found drift: {{ $labels.kind }}."
            description: The audit log's `firewall` records say what changed, and whether it was repaired.

        # A proxy that restarts has no series for a guard that has died meanwhile.
        - alert: EgressFirewallUnguarded
          expr: |
            egress_firewall_ok{job="egressgate"} == 0
            or (
              (last_over_time(egress_firewall_ok{job="egressgate"}[1d]) unless egress_firewall_ok{job="egressgate"})
              and ignoring (bridge) up{job="egressgate"} == 1
            )
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "The guard of {{ $labels.bridge }} is silent, or cannot repair its drift."
            description: Sandboxes may reach the host and each other. Run `egressgate net status`.

    # These compare each rule with its own past. They read a week of samples, so they run only once a minute.
    - name: egressgate-uploads
      interval: 1m
      rules:
        # A rule has no series until its first byte. If the series or its process began within the hour, all of it counts.
        - record: rule:egress_upload_bytes:increase1h
          expr: |
            sum by (job, team, rule) (
              egress_bytes_total{job="egressgate", direction="up"}
              and (
                count_over_time(egress_bytes_total{job="egressgate", direction="up"}[1h])
                  < on (job, instance) group_left count_over_time(egress_open_connections{job="egressgate"}[1h])
                or egress_bytes_total{job="egressgate", direction="up"}
                  and on (job, instance) time() - process_start_time_seconds{job="egressgate"} < 3600
              )
              unless egress_bytes_total{job="egressgate", direction="up"}
                < increase(egress_bytes_total{job="egressgate", direction="up"}[1h])
              or increase(egress_bytes_total{job="egressgate", direction="up"}[1h])
            )

        - record: rule:egress_upload_bytes:increase1d
          expr: sum_over_time(rule:egress_upload_bytes:increase1h[1d:1h])

        - alert: EgressUnusualUpload
          expr: |
            rule:egress_upload_bytes:increase1h > 4 * 2^20
            unless
            rule:egress_upload_bytes:increase1h <= 5 * max_over_time(rule:egress_upload_bytes:increase1h[7d] offset 1h)
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ with $labels.team }}Agents of team {{ . }}{{ else }}Clients{{ end }} sent {{ $value | humanize1024 }}B
              in an hour under {{ with $labels.rule }}the rule {{ . }}{{ else }}no rule{{ end }}, far more than usual.
            description: >-
              Data may be leaving through an allowed host. The console's history shows who sent it, and so does
              `egressgate audit report --since 1h{{ with $labels.team }} --team {{ . }}{{ end }}`.

        # This waits until Prometheus has two days of history, since every busy rule would look unusual before that.
        - alert: EgressUnusualDailyUpload
          expr: |
            rule:egress_upload_bytes:increase1d > 16 * 2^20
            and on (job) count_over_time(up{job="egressgate"}[6d:1h] offset 2d)
            unless
            rule:egress_upload_bytes:increase1d <= 5 * max_over_time(rule:egress_upload_bytes:increase1d[7d] offset 1d)
          labels: {severity: warning}
          annotations:
            summary: >-
              {{ with $labels.team }}Agents of team {{ . }}{{ else }}Clients{{ end }} sent {{ $value | humanize1024 }}B
              in a day under {{ with $labels.rule }}the rule {{ . }}{{ else }}no rule{{ end }}, far more than usual.
            description: >-
              Data may be leaving slowly through an allowed host. The console's history shows who sent it, and so does
              `egressgate audit report --since 1d{{ with $labels.team }} --team {{ . }}{{ end }}`.
