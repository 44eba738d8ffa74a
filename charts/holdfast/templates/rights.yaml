{{- $rights := .Files.Get "generated/rights.yaml" | fromYaml }}
{{- $home := .Release.Namespace }}
{{- $everywhere := concat $rights.namespaced $rights.clusterWide }}
{{- $atHome := $rights.lease }}
{{- if .Values.manageSnapshotController }}
{{- if .Values.namespaces }}
{{- fail "manageSnapshotController needs cluster-wide rights: turn it off, or empty namespaces" }}
{{- end }}
{{- $everywhere = concat $everywhere $rights.snapshotController }}
{{- $atHome = concat $atHome $rights.snapshotControllerLease }}
{{- end }}
{{- with .Values.teams.secret }}
{{- $atHome = append $atHome (dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (list .) "verbs" (list "get")) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdfast
  namespace: {{ quote $home }}
  labels: {{ include "holdfast.labels" . }}
{{- range .Values.namespaces }}
{{- include "holdfast.grant" (dict "kind" "Role" "name" "holdfast-operator" "within" . "home" $home "rules" $rights.namespaced) }}
{{- else }}
{{- include "holdfast.grant" (dict "kind" "ClusterRole" "name" "holdfast" "home" $home "rules" $everywhere) }}
{{- end }}
{{- include "holdfast.grant" (dict "kind" "Role" "name" "holdfast" "within" $home "home" $home "rules" $atHome) }}
