{{- /* Helm would never upgrade the CRDs if they were in crds/. */}}
{{- if .Values.installCRDs }}
{{- range $path, $_ := .Files.Glob "generated/crds/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- end }}
{{- if .Values.installPolicies }}
---
{{ .Files.Get "generated/policies.yaml" }}
{{- end }}
