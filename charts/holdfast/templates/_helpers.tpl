{{- define "holdfast.labels" -}}
{app.kubernetes.io/name: holdfast}
{{- end }}

{{/* A role and its binding to the operator. Takes kind, name, within, home and rules. */}}
{{- define "holdfast.grant" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  name: {{ .name }}
  {{- with .within }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ include "holdfast.labels" . }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  name: {{ .name }}
  {{- with .within }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{ include "holdfast.labels" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: holdfast, namespace: {{ quote .home }}}
{{- end }}
