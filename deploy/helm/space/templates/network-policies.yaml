{{/* Takes (list $ COMPONENT PORT PEERS), where PEERS are the components that may reach that port. */}}
{{- define "space.ingressPolicy" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "space.metadata" (list $root $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "space.selector" (list $root $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if has $component (list "api" "data-plane") }}
    - ports: [{port: 8080}]
      {{- with $root.Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- if index . 3 }}
    - ports: [{port: {{ index . 2 }}}]
      from:
        {{- range index . 3 }}
        - podSelector:
            matchLabels:
              {{- include "space.selector" (list $root .) | nindent 14 }}
        {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
# The worker takes a Unix socket inside a sandbox's Pod, so nothing connects to one over the network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sandboxes
  namespace: {{ include "space.sandboxNamespace" . | quote }}
spec:
  # Every Pod there, so that dropping a label frees none.
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except:
              - 0.0.0.0/8
              - 10.0.0.0/8
              - 100.64.0.0/10
              - 127.0.0.0/8
              - 168.63.129.16/32 # Azure's host services.
              - 169.254.0.0/16
              - 172.16.0.0/12
              - 192.0.0.0/24
              - 192.0.2.0/24
              - 192.88.99.0/24
              - 192.168.0.0/16
              - 198.18.0.0/15
              - 198.51.100.0/24
              - 203.0.113.0/24
              - 224.0.0.0/3
        {{- range .Values.networkPolicy.sandboxEgressCidrs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- with .Values.networkPolicy.dns }}
    - to: {{ toJson . }}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
{{- $dataPlane := ternary (list "data-plane") list .Values.dataPlane.enabled }}
{{- include "space.ingressPolicy" (list . "worker" 7071 (prepend $dataPlane "api")) }}
{{- include "space.ingressPolicy" (list . "api" 7070 (prepend $dataPlane "worker")) }}
{{- if .Values.dataPlane.enabled }}
{{- include "space.ingressPolicy" (list . "data-plane" 0 list) }}
{{- end }}
{{- if .Values.database.bundled.enabled }}
{{- include "space.ingressPolicy" (list . "postgres" 5432 (concat (list "api" "migrate") $dataPlane)) }}
{{- end }}
{{- if .Values.objectStore.bundled.enabled }}
{{- include "space.ingressPolicy" (list . "s3" 9000 (list "worker")) }}
{{- end }}
{{- end }}
