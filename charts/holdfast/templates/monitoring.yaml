{{- $labels := merge (include "holdfast.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.prometheus }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: holdfast-operator
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{ include "holdfast.labels" . }}
  podMetricsEndpoints:
    # The label namespace is that of a database, and not the operator's.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: holdfast-databases
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" .Values.namespaces) (empty .Values.namespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: holdfast.dev/instance, operator: Exists}
  podMetricsEndpoints:
    - {port: holdfast, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: holdfast
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: holdfast-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  holdfast.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
