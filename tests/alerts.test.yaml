# For `promtool test rules`.
rule_files: [../charts/holdfast/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="down",condition="Ready"}', values: 1 0+0x9}
      - {series: 'holdfast_database_hibernated{namespace="shop",kind="Postgres",database="down"}', values: 0+0x10}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="asleep",condition="Ready"}', values: 0+0x10}
      - {series: 'holdfast_database_hibernated{namespace="shop",kind="Postgres",database="asleep"}', values: 1+0x10}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="far",condition="Ready"}', values: 0+0x20}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="far",condition="Following"}', values: 0+0x20}
      - {series: 'holdfast_failovers_total{namespace="shop",pod="down-2",planned="false"}', values: 0 0 1+0x8}
      - {series: 'holdfast_failovers_total{namespace="shop",pod="down-3",planned="true"}', values: 0 0 1+0x8}
      - {series: 'holdfast_operator_leader{pod="standby"}', values: 0+0x12}
    alert_rule_test:
      - {eval_time: 2m, alertname: HoldfastDatabaseDown, exp_alerts: []}
      - eval_time: 4m
        alertname: HoldfastDatabaseDown
        exp_alerts:
          - exp_labels: {namespace: shop, kind: Postgres, database: down, condition: Ready, severity: critical}
            exp_annotations: {summary: shop/down takes no writes}
      - eval_time: 4m
        alertname: HoldfastFailover
        exp_alerts:
          - exp_labels: {namespace: shop, pod: down-2, planned: "false", severity: warning}
            exp_annotations: {summary: shop/down-2 has taken over from a primary that failed}
      - eval_time: 11m
        alertname: HoldfastOperatorDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No Holdfast operator leads, so nothing is repaired, backed up on schedule or reported"}
      - eval_time: 16m
        alertname: HoldfastStandbyNotFollowing
        exp_alerts:
          - exp_labels: {namespace: shop, kind: Postgres, database: far, condition: Following, severity: critical}
            exp_annotations: {summary: The standby shop/far does not follow its source}
  # `chosen` has one instance or is Async, `mended` is durable again in time, and `far` is a standby.
  - interval: 1m
    input_series:
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="exposed",condition="Durable"}', values: 0+0x20}
      - {series: 'holdfast_database_replicated{namespace="shop",kind="Postgres",database="exposed"}', values: 1+0x20}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="chosen",condition="Durable"}', values: 0+0x20}
      - {series: 'holdfast_database_replicated{namespace="shop",kind="Postgres",database="chosen"}', values: 0+0x20}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="mended",condition="Durable"}', values: 0+0x10 1+0x9}
      - {series: 'holdfast_database_replicated{namespace="shop",kind="Postgres",database="mended"}', values: 1+0x20}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="far",condition="Durable"}', values: 0+0x20}
      - {series: 'holdfast_database_condition{namespace="shop",kind="Postgres",database="far",condition="Following"}', values: 1+0x20}
      - {series: 'holdfast_database_replicated{namespace="shop",kind="Postgres",database="far"}', values: 1+0x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: HoldfastNotDurable
        exp_alerts:
          - exp_labels: {namespace: shop, kind: Postgres, database: exposed, condition: Durable, severity: warning}
            exp_annotations: {summary: "Commits of shop/exposed may not survive the loss of a node, and its status says why"}
  # The clock starts at 0. `sick` is just past each of the other limits, and `well` just within.
  - interval: 1m
    input_series:
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="sick",condition="Ready"}', values: -1+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="well",condition="Ready"}', values: 1+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="sick",condition="Healthy"}', values: 0+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="well",condition="Healthy"}', values: 1+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="sick",condition="Progressing"}', values: 1+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="well",condition="Progressing"}', values: 0+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="sick",condition="DiskPressure"}', values: 1+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="well",condition="DiskPressure"}', values: 0+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="sick",condition="Recoverable"}', values: 0+0x130}
      - {series: 'holdfast_database_condition{namespace="a",kind="Etcd",database="well",condition="Recoverable"}', values: 0+0x130}
      - {series: 'holdfast_database_change_refused{namespace="a",kind="Etcd",database="sick"}', values: 1+0x130}
      - {series: 'holdfast_database_change_refused{namespace="a",kind="Etcd",database="well"}', values: 0+0x130}
      - {series: 'holdfast_database_archived{namespace="a",kind="Etcd",database="sick"}', values: 1+0x130}
      - {series: 'holdfast_database_archived{namespace="a",kind="Etcd",database="well"}', values: 0+0x130}
      - {series: 'holdfast_replication_lag_seconds{namespace="a",kind="Etcd",database="sick"}', values: 61+0x130}
      - {series: 'holdfast_replication_lag_seconds{namespace="a",kind="Etcd",database="well"}', values: 59+0x130}
      - {series: 'holdfast_instance_stale{namespace="a",kind="Etcd",database="sick"}', values: 1+0x130}
      - {series: 'holdfast_instance_stale{namespace="a",kind="Etcd",database="well"}', values: 0+0x130}
      - {series: 'holdfast_connections{namespace="a",kind="Etcd",database="sick"}', values: 91+0x130}
      - {series: 'holdfast_connections{namespace="a",kind="Etcd",database="well"}', values: 89+0x130}
      - {series: 'holdfast_connections_limit{namespace="a",kind="Etcd",database="sick"}', values: 100+0x130}
      - {series: 'holdfast_connections_limit{namespace="a",kind="Etcd",database="well"}', values: 100+0x130}
      - {series: 'holdfast_volume_used_bytes{namespace="a",kind="Etcd",database="sick"}', values: 96+0x130}
      - {series: 'holdfast_volume_used_bytes{namespace="a",kind="Etcd",database="well"}', values: 94+0x130}
      - {series: 'holdfast_volume_capacity_bytes{namespace="a",kind="Etcd",database="sick"}', values: 100+0x130}
      - {series: 'holdfast_volume_capacity_bytes{namespace="a",kind="Etcd",database="well"}', values: 100+0x130}
      - {series: 'holdfast_archive_delay_seconds{namespace="a",kind="Etcd",database="sick"}', values: 121+0x130}
      - {series: 'holdfast_archive_delay_seconds{namespace="a",kind="Etcd",database="well"}', values: 10+0x130}
      - {series: 'holdfast_last_backup_timestamp_seconds{namespace="a",kind="Etcd",database="sick"}', values: -700000+0x130}
      - {series: 'holdfast_last_backup_timestamp_seconds{namespace="a",kind="Etcd",database="well"}', values: 0+0x130}
      - {series: 'holdfast_last_passed_drill_timestamp_seconds{namespace="a",kind="Etcd",database="sick"}', values: -1300000+0x130}
      - {series: 'holdfast_last_passed_drill_timestamp_seconds{namespace="a",kind="Etcd",database="well"}', values: -700000+0x130}
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{namespace="a",kind="Etcd",database="sick"}', values: 1200000+0x130}
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{namespace="a",kind="Etcd",database="well"}', values: 1300000+0x130}
      - {series: holdfast_operator_leader, values: 1+0x130}
    promql_expr_test:
      - expr: count by (database) (count by (database, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 125m
        exp_samples: [{labels: '{database="sick"}', value: 14}]
