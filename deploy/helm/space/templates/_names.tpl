{{/* Short enough for the longest suffix and a StatefulSet's revision label. */}}
{{- define "space.name" -}}
{{- ternary .Release.Name (printf "%s-space" .Release.Name) (contains "space" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* For objects that have no namespace. */}}
{{- define "space.clusterName" -}}
{{ .Release.Namespace }}-{{ include "space.name" . }}
{{- end }}

{{- define "space.keys" -}}
{{ .Values.keys.prefix | default (include "space.name" .) }}
{{- end }}

{{- define "space.sandboxNamespace" -}}
{{ .Values.sandboxes.namespace | default (printf "%s-sandboxes" (trunc 53 .Release.Namespace)) }}
{{- end }}

{{- define "space.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* This and the next two take (list $ COMPONENT). */}}
{{- define "space.host" -}}
{{ include "space.name" (first .) }}-{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end }}

{{- define "space.selector" -}}
app.kubernetes.io/name: space
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "space.metadata" -}}
name: {{ include "space.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "space.selector" . | nindent 2 }}
{{- end }}

{{- define "space.controller" -}}
{{ .Values.controller.clusterIP | default (include "space.host" (list . "controller")) }}:7070
{{- end }}
