{{- if .Values.dataPlane.enabled }}
{{ include "space.server" (list . "data-plane" .Values.dataPlane) }}
{{- end }}
