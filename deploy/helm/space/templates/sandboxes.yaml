apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "space.sandboxNamespace" . | quote }}
  labels:
    {{- include "space.selector" (list . "sandbox") | nindent 4 }}
    # The api may make any Pod here, so this is what keeps it off the nodes.
    pod-security.kubernetes.io/enforce: restricted
{{- with .Values.sandboxes.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: sandboxes
  namespace: {{ include "space.sandboxNamespace" $ | quote }}
spec:
  hard: {{ toJson . }}
{{- end }}
