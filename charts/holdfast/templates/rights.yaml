{{- $rights := .Files.Get "generated/rights.yaml" | fromYaml }}
{{- $home := .Release.Namespace }}
{{- $older := .Values.older }}
{{- $families := include "holdfast.families" $older | splitList "," | compact }}
{{- $served := $rights.namespaced }}
{{- range $families }}
{{- $served = concat $served (get $rights.older .) }}
{{- end }}
{{- $everywhere := concat $served $rights.clusterWide }}
{{- $atHome := $rights.lease }}
{{- $elsewhere := ternary "" .Values.snapshotControllerNamespace (eq .Values.snapshotControllerNamespace $home) }}
{{- if .Values.manageSnapshotController }}
{{- if .Values.namespaces }}
{{- fail "manageSnapshotController needs cluster-wide rights: turn it off, or empty namespaces" }}
{{- end }}
{{- $everywhere = concat $everywhere $rights.snapshotController }}
{{- if not $elsewhere }}
{{- $atHome = concat $atHome $rights.snapshotControllerLease }}
{{- end }}
{{- else if or .Values.snapshotControllerNamespace (has "openshift" $families) }}
{{- fail "snapshotControllerNamespace and serving openshift need manageSnapshotController: turn that on" }}
{{- end }}
{{- if and $families $older.installCRDs }}
{{- if .Values.namespaces }}
{{- fail "an operator that is confined to namespaces cannot install CRDs: see that they exist, and turn older.installCRDs off" }}
{{- end }}
{{- range $families }}
{{- $everywhere = append $everywhere (get $rights.olderCRDs .) }}
{{- end }}
{{- end }}
{{- if has "openshift" $families }}
{{- $everywhere = append $everywhere (dict "apiGroups" (list "config.openshift.io") "resources" (list "clusteroperators" "clusteroperators/status") "resourceNames" (list (default "csi-snapshot-controller" $older.clusterOperator)) "verbs" (list "get" "create" "patch")) }}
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
{{- include "holdfast.grant" (dict "kind" "Role" "name" "holdfast-operator" "within" . "home" $home "rules" $served) }}
{{- else }}
{{- include "holdfast.grant" (dict "kind" "ClusterRole" "name" "holdfast" "home" $home "rules" $everywhere) }}
{{- end }}
{{- include "holdfast.grant" (dict "kind" "Role" "name" "holdfast" "within" $home "home" $home "rules" $atHome) }}
{{- with $elsewhere }}
{{- include "holdfast.grant" (dict "kind" "Role" "name" "holdfast-snapshot-lease" "within" . "home" $home "rules" $rights.snapshotControllerLease) }}
{{- end }}
