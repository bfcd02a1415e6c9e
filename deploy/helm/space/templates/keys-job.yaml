{{- define "space.keysHook" -}}
{{ include "space.metadata" (list (first .) "keys") }}
annotations:
  helm.sh/hook: pre-install
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.keys.generate }}
{{- $name := printf "%s-keys" (include "space.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "space.keysHook" (list . 0) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "space.keysHook" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "space.keysHook" (list . 1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "space.keysHook" (list . 2) | nindent 2 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        {{- include "space.selector" (list . "keys") | nindent 8 }}
    spec:
      {{- include "space.pod" (list . .Values.api) | nindent 6 }}
      {{- include "space.runAs" 901 | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      containers:
        - name: keys
          {{- include "space.container" . | nindent 10 }}
          {{- include "space.confined" . | nindent 10 }}
          command: [space, serve, keys, {{ include "space.keys" . | quote }}]
          env:
            - {name: SPACE_CONTROLLER, value: {{ include "space.controller" . | quote }}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
{{- end }}
