{{ include "space.server" (list . "api" .Values.api) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "space.metadata" (list . "controller") | nindent 2 }}
spec:
  {{- with .Values.controller.clusterIP }}
  clusterIP: {{ . }}
  {{- end }}
  selector:
    {{- include "space.selector" (list . "api") | nindent 4 }}
  ports:
    - {name: controller, port: 7070, targetPort: controller}
