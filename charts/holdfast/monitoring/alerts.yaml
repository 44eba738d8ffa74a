groups:
  - name: holdfast
    rules:
      - alert: HoldfastOperatorDown
        expr: absent(holdfast_operator_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No Holdfast operator leads, so nothing is repaired, backed up on schedule or reported"
      - alert: HoldfastDatabaseDown
        expr: >-
          holdfast_database_condition{condition="Ready"} == 0
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.database }} takes no writes"
      - alert: HoldfastDatabaseUnattended
        expr: holdfast_database_condition{condition="Ready"} == -1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator cannot look after {{ $labels.namespace }}/{{ $labels.database }}, and its status says why"
      - alert: HoldfastDatabaseDegraded
        expr: >-
          holdfast_database_condition{condition="Healthy"} == 0
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.database }} has an instance that is not ready"
      - alert: HoldfastNotDurable
        expr: >-
          holdfast_database_condition{condition="Durable"} == 0
          and on (namespace, kind, database) holdfast_database_replicated == 1
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Commits of {{ $labels.namespace }}/{{ $labels.database }} may not survive the loss of a node, and its status says why"
      - alert: HoldfastStandbyNotFollowing
        expr: >-
          holdfast_database_condition{condition="Following"} == 0
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The standby {{ $labels.namespace }}/{{ $labels.database }} does not follow its source"
      - alert: HoldfastSlotsNotSynced
        expr: holdfast_database_condition{condition="SlotsSynced"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Logical replication from {{ $labels.namespace }}/{{ $labels.database }} is paused, or would not survive a failover"
      - alert: HoldfastChangeStuck
        expr: holdfast_database_condition{condition="Progressing"} == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A change of {{ $labels.namespace }}/{{ $labels.database }} has not finished in two hours"
      - alert: HoldfastChangeRefused
        expr: holdfast_database_change_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A change of {{ $labels.namespace }}/{{ $labels.database }} is not applied, and its status says why"
      - alert: HoldfastFailover
        expr: increase(holdfast_failovers_total{planned="false"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has taken over from a primary that failed"
      - alert: HoldfastReplicaBehind
        expr: holdfast_replication_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is over a minute behind its primary"
      - alert: HoldfastReplicaStale
        expr: holdfast_instance_stale == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is too far behind, and has left the read Service"
      - alert: HoldfastConnectionsNearLimit
        expr: holdfast_connections / holdfast_connections_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} has used 90% of its connections"
      - alert: HoldfastDiskPressure
        expr: holdfast_database_condition{condition="DiskPressure"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A volume of {{ $labels.namespace }}/{{ $labels.database }} is 80% full, and its status says why"
      - alert: HoldfastDiskNearlyFull
        expr: holdfast_volume_used_bytes / holdfast_volume_capacity_bytes > 0.95
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The volume of {{ $labels.namespace }}/{{ $labels.pod }} is 95% full"
      - alert: HoldfastArchiveBehind
        expr: holdfast_archive_delay_seconds > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The latest commits of {{ $labels.namespace }}/{{ $labels.database }} are not in its archive"
      - alert: HoldfastNotRecoverable
        expr: >-
          holdfast_database_condition{condition="Recoverable"} == 0
          and on (namespace, kind, database) holdfast_database_archived == 1
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.database }} cannot be restored from its archive, and its status says why"
      - alert: HoldfastBackupOld
        expr: >-
          time() - holdfast_last_backup_timestamp_seconds > 8 * 86400
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.database }} has had no backup in eight days"
      - alert: HoldfastDrillOld
        expr: >-
          time() - holdfast_last_passed_drill_timestamp_seconds > 15 * 86400
          unless on (namespace, kind, database) holdfast_database_hibernated == 1
          unless on (namespace, kind, database) holdfast_database_condition{condition="Following"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No backup of {{ $labels.namespace }}/{{ $labels.database }} has passed a restore drill in 15 days"
      - alert: HoldfastCertificateEnding
        expr: holdfast_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.namespace }}/{{ $labels.pod }} ends within two weeks"
