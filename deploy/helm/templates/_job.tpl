{{/* One role's Job. The exit codes are those of orchestrator/cluster/pod.py. */}}
{{- define "paceline.job" }}
{{- $values := .root.Values }}
{{- $name := .root.Release.Name }}
{{- $pod := mergeOverwrite (deepCopy $values.pods) (deepCopy .own) }}
{{- $resources := $pod.resources }}
{{- if and .gpus $values.gpuResource }}
{{- $resources = mergeOverwrite (dict "limits" (dict $values.gpuResource (int .gpus))) $resources }}
{{- end }}
{{- if and .gpus $values.rdmaResources }}
{{- $resources = mergeOverwrite (dict "limits" (deepCopy $values.rdmaResources)) $resources }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-{{ .role }}-{{ .launch }}
  labels:
    {{- include "paceline.labels" .root | nindent 4 }}
    app.kubernetes.io/component: {{ .role }}
spec:
  completionMode: Indexed
  completions: {{ int .count }}
  parallelism: {{ int .count }}
  backoffLimitPerIndex: {{ int $values.backoffLimit }}
  podFailurePolicy: # with one, a pod is replaced only once it has ended: see _janitor.tpl
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: Ignore # it saved and left at SIGTERM
        onExitCodes: { containerName: paceline, operator: In, values: [75] }
      - action: FailJob # the run has failed, and a new pod cannot mend that
        onExitCodes: { containerName: paceline, operator: In, values: [3] }
  template:
    metadata:
      labels:
        {{- include "paceline.labels" .root | nindent 8 }}
        app.kubernetes.io/component: {{ .role }}
      annotations: {{ toJson $pod.annotations }}
    spec:
      restartPolicy: Never
      subdomain: {{ $name }}
      terminationGracePeriodSeconds: {{ add (int .run.graceSeconds) 30 }}
      shareProcessNamespace: true # so that the pause process reaps what envs leave behind
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      securityContext: {{ toJson $pod.podSecurityContext }}
      {{- range list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
      {{- if get $pod . }}
      {{ . }}: {{ get $pod . | toJson }}
      {{- end }}
      {{- end }}
      containers:
        - name: paceline
          image: {{ quote $values.image }}
          imagePullPolicy: {{ $values.imagePullPolicy }}
          command: [python, -P, -m, orchestrator.cluster.pod, {{ toJson .run.dir }}, {{ quote .launch }}]
          args: {{ concat (list .role "/etc/paceline/run.toml" "/etc/paceline/kubernetes.toml") .args | toJson }}
          envFrom:
            - secretRef:
                name: {{ $values.secrets.existingSecret | default $name }}
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            {{- $defaults := dict "HF_HOME" (print $values.volume.mountPath "/huggingface") }}
            {{- if not .gpus }}{{ $_ := set $defaults "NVIDIA_VISIBLE_DEVICES" "void" }}{{ end }}
            {{- if and .gpus $values.gpuResource }}{{ $_ := set $defaults "PACELINE_GPUS" (int .gpus) }}{{ end }}
            {{- range $variable, $value := mergeOverwrite $defaults $pod.env }}
            - name: {{ quote $variable }}
              value: {{ ternary $value (toJson $value) (kindIs "string" $value) | toJson }}
            {{- end }}
          {{- if .alive }}
          ports:
            - name: http
              containerPort: {{ get .run.ports .role | int }}
          startupProbe:
            httpGet: { path: {{ .alive }}, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div $pod.startupSeconds 10 }}
          # The supervisor in the pod restarts its role, which takes as long as the first start.
          livenessProbe:
            httpGet: { path: {{ .alive }}, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div $pod.startupSeconds 10 }}
          readinessProbe:
            httpGet: { path: {{ .ready }}, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $pod.securityContext }}
          volumeMounts:
            - { name: data, mountPath: {{ quote $values.volume.mountPath }} }
            - { name: config, mountPath: /etc/paceline, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
            {{- range $pod.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ $values.volume.existingClaim | default $name }}
        - name: config
          secret:
            secretName: {{ $name }}-config-{{ .launch }}
        - name: shm # NCCL and vLLM need more than a container's 64 MB
          emptyDir: { medium: Memory }
        {{- range $pod.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
