{{- $bundled := .Values.database.bundled }}
{{- if $bundled.enabled }}
{{- $this := list . "postgres" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "space.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "space.selector" $this | nindent 4 }}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "space.metadata" $this | nindent 2 }}
spec:
  serviceName: {{ include "space.name" . }}-postgres
  selector:
    matchLabels:
      {{- include "space.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "space.selector" $this | nindent 8 }}
    spec:
      {{- include "space.pod" (list . dict) | nindent 6 }}
      {{- include "space.runAs" 999 | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: postgres
          image: {{ quote $bundled.image }}
          {{- include "space.confined" . | nindent 10 }}
          env:
            - {name: POSTGRES_USER, value: space}
            {{- include "space.secretVariable" (list "POSTGRES_PASSWORD" (printf "%s-passwords" (include "space.keys" .)) "database") | nindent 12 }}
            # Below the volume's root, which initdb would have to own.
            - {name: PGDATA, value: /data/postgres}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            # Over TCP, on which the server that runs during initialisation does not listen.
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=space]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $bundled.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  {{- include "space.claim" $bundled | nindent 2 }}
{{- end }}
