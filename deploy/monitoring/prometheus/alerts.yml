# These go by the labels `run` and `component`, which /targets gives.
# `promtool test rules alerts_test.yml` tests them.
groups:
  - name: paceline
    rules:
      - alert: PacelineStalled
        expr: max by (run) (paceline_stalled) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} makes no progress"
          action: "`paceline status RUN_DIR` names what it waits for. Read that role's log."

      # A run that ends in the normal way takes its orchestrator along, so the last step is left out.
      - alert: PacelineOrchestratorDown
        expr: |
          max by (run) (up{component="orchestrator"}) == 0
          and on (run)
            max by (run) (last_over_time(paceline_planned_steps[6h]))
            - max by (run) (last_over_time(paceline_step[6h])) > 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} went silent before its last step"
          action: "`paceline status RUN_DIR` says whether it failed or was stopped. The same command resumes it."

      - alert: PacelineWorkerDown
        expr: |
          max by (run) (paceline_workers_wanted - paceline_workers_serving) > 0
          or max by (run) (paceline_workers_faulty) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} lacks {{ $value }} of its workers"
          action: "`paceline status RUN_DIR` gives each worker's fault. Read its log, and check its GPU."

      - alert: PacelineTeacherDown
        expr: max by (run) (paceline_groups_waiting_for_teacher) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} groups of {{ $labels.run }} wait for their teacher"
          action: "`paceline status RUN_DIR` gives its fault. Bring the teacher back; the groups wait, and none is lost."

      - alert: PacelineRestarting
        expr: sum by (run, role) (increase(paceline_restarts_total[30m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} keeps replacing its {{ $labels.role }}"
          action: "RUN_DIR/faults.jsonl has each cause. A SIGKILL most often means too little memory."

      # `> 0` leaves out steps that trained nothing, and the NaN before the first step.
      - alert: PacelineMismatchRising
        expr: |
          avg_over_time((max by (run) (paceline_step_mismatch) > 0)[30m:1m]) > 0.1
          or
            avg_over_time((max by (run) (paceline_step_mismatch) > 0)[30m:1m]) > 0.01
            > 3 * avg_over_time((max by (run) (paceline_step_mismatch) > 0)[6h:1m] offset 30m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sampler and the trainer of {{ $labels.run }} are drifting apart"
          action: "Lower trainer.lr with `paceline set`, or restart with a lower train.max_staleness."

      - alert: PacelineNoSignal
        expr: |
          sum by (run) (increase(paceline_groups_total{outcome="no_signal"}[1h]))
          / sum by (run) (increase(paceline_groups_total[1h])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nearly all groups of {{ $labels.run }} have equal rewards, and teach nothing"
          action: "Read some in `paceline view RUN_DIR`. The tasks are too hard or too easy, or scoring is broken."

      - alert: PacelineEpisodeErrors
        expr: |
          sum by (run, split, env) (increase(paceline_episode_errors_total[30m]))
          / sum by (run, split, env) (increase(paceline_episodes_total[30m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the episodes of {{ $labels.split }}.envs.{{ $labels.env }} fail in {{ $labels.run }}"
          action: "`paceline view RUN_DIR` shows the errors, and the orchestrator's log their tracebacks."

      - alert: PacelineDiskLow
        expr: |
          min by (run) (paceline_disk_free_bytes / paceline_disk_size_bytes) < 0.05
          or
            min by (run) (paceline_disk_free_bytes / paceline_disk_size_bytes) < 0.25
            and min by (run) (predict_linear(paceline_disk_free_bytes[2h], 6 * 3600)) < 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.run }} is nearly full, or will be within six hours"
          action: "Free some space, or restart with a lower trainer.keep_checkpoints and eval.max_owed."

      - alert: PacelineRunnerBlocked
        expr: max by (run) (rate(paceline_runner_event_loop_lag_seconds_sum[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A runner of {{ $labels.run }} keeps its episodes waiting half of the time"
          action: "Make the env's blocking hooks plain `def`, or restart with more orchestrator.runners."
