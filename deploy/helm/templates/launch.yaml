{{- /*
One launch of the run: its config and its Jobs. They are Jobs so that a finished run frees its GPUs and
stays finished. A Job cannot be edited, so each launch has new names, and an upgrade replaces the last one's.
*/}}
{{- if .Values.config }}
{{- $run := include "paceline.run" . | fromJson }}
{{- $launch := print (toJson .Values) .Chart.Version (.Values.launch | default uuidv4) | sha256sum | trunc 6 }}
apiVersion: v1
kind: Secret # since a config may hold keys
metadata:
  name: {{ .Release.Name }}-config-{{ $launch }}
  labels:
    {{- include "paceline.labels" . | nindent 4 }}
    app.kubernetes.io/component: config
immutable: true
stringData:
  run.toml: {{ toJson .Values.config }}
  kubernetes.toml: |
    [run]
    dir = {{ toJson $run.dir }}

    [orchestrator]
    port = {{ int $run.ports.orchestrator }}

    [trainer]
    address = "{{ .Release.Name }}-trainer-{{ $launch }}-0.{{ .Release.Name }}:29500"
    metrics_port = {{ int $run.ports.trainer }}
    gpus = []

    [inference]
    port = {{ int $run.ports.worker }}
    gpus = []
  {{- range $name, $text := .Values.files }}
  {{- if has $name (list "run.toml" "kubernetes.toml") }}{{ fail (print "files cannot have the name " $name) }}{{ end }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
{{- $common := dict "root" . "run" $run "launch" $launch }}
{{- /* A role shares out its machine's GPUs and cores by the count of workers, and a pod has one at most. */}}
{{- $alone := list "--set=inference.host=$(POD_IP)" "--set=inference.workers=1" }}
{{- include "paceline.job" (merge (dict
  "role" "orchestrator" "own" .Values.orchestrator "count" 1 "gpus" 0 "alive" "/healthz" "ready" "/readyz"
  "args" (list "--set=orchestrator.host=$(POD_IP)" "--set=inference.host=$(POD_IP)")) $common) }}
{{- include "paceline.job" (merge (dict
  "role" "trainer" "own" .Values.trainer "count" $run.nodes "gpus" $run.ranksPerNode "alive" "/metrics" "ready" "/metrics"
  "args" (concat $alone (list "--set=trainer.metrics_host=$(POD_IP)" "--node" "$(JOB_COMPLETION_INDEX)"))) $common) }}
{{- if $run.workers }}
{{- include "paceline.job" (merge (dict
  "role" "worker" "own" .Values.workers "count" $run.workers "gpus" $run.gpusPerWorker "alive" "/health" "ready" "/health"
  "args" $alone) $common) }}
{{- end }}
{{- if (.Values.runners).count }}
{{- /* A runner has no port to probe. Its own command replaces its process if that hangs. */}}
{{- include "paceline.job" (merge (dict
  "role" "runner" "own" (omit .Values.runners "count") "count" .Values.runners.count "gpus" 0
  "args" (list "--set=inference.host=$(POD_IP)")) $common) }}
{{- end }}
{{- if (.Values.janitor).enabled }}
{{- include "paceline.janitor" $common }}
{{- end }}
{{- else }}
{{- $_ := required "give the run's TOML: --set-file config=run.toml" .Values.config }}
{{- end }}
