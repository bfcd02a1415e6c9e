{{- $bundled := .Values.objectStore.bundled }}
{{- if $bundled.enabled }}
{{- $this := list . "s3" }}
{{- $passwords := printf "%s-passwords" (include "space.keys" .) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "space.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "space.selector" $this | nindent 4 }}
  ports:
    - {name: s3, port: 9000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "space.metadata" $this | nindent 2 }}
spec:
  serviceName: {{ include "space.name" . }}-s3
  selector:
    matchLabels:
      {{- include "space.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "space.selector" $this | nindent 8 }}
    spec:
      {{- include "space.pod" (list . dict) | nindent 6 }}
      {{- include "space.runAs" 1000 | nindent 6 }}
      automountServiceAccountToken: false
      initContainers:
        # To the posix backend, a directory is a bucket.
        - name: bucket
          image: {{ quote $bundled.image }}
          {{- include "space.confined" . | nindent 10 }}
          command: [mkdir, -p, /data/buckets/space]
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: s3
          image: {{ quote $bundled.image }}
          {{- include "space.confined" . | nindent 10 }}
          args: [posix, /data/buckets]
          env:
            {{- include "space.secretVariable" (list "ROOT_ACCESS_KEY_ID" $passwords "s3-key-id") | nindent 12 }}
            {{- include "space.secretVariable" (list "ROOT_SECRET_ACCESS_KEY" $passwords "s3-secret-key") | nindent 12 }}
            - {name: VGW_PORT, value: ":9000"}
            - {name: VGW_REGION, value: us-east-1}
            - {name: VGW_HEALTH, value: /_/health}
            - {name: VGW_QUIET, value: "true"}
          ports:
            - {name: s3, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /_/health, port: s3}
            periodSeconds: 5
          resources: {{ toJson $bundled.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
  {{- include "space.claim" $bundled | nindent 2 }}
{{- end }}
