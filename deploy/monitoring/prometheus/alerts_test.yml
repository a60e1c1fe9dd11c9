# In each test the run "bad" has the fault, and the others come close to it and must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'paceline_stalled{run="bad"}', values: "0x4 1x5"}
      - {series: 'paceline_stalled{run="recovered"}', values: "1x4 0x5"}
    alert_rule_test:
      - {alertname: PacelineStalled, eval_time: 10m, exp_alerts: [{
          exp_labels: {run: bad, severity: critical},
          exp_annotations: {
            summary: bad makes no progress,
            action: "`paceline status RUN_DIR` names what it waits for. Read that role's log."}}]}

  - interval: 1m
    input_series:
      - {series: 'up{run="bad", component="orchestrator"}', values: "1x5 0x500"}
      - {series: 'paceline_step{run="bad"}', values: "0+1x5 stale"}
      - {series: 'paceline_planned_steps{run="bad"}', values: "100x5 stale"}
      - {series: 'up{run="done", component="orchestrator"}', values: "1x5 0x500"}
      - {series: 'paceline_step{run="done"}', values: "94+1x5 stale"}
      - {series: 'paceline_planned_steps{run="done"}', values: "100x5 stale"}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 8m, exp_samples: []}
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="PacelineOrchestratorDown", run="bad"}', value: 1}]
      - {expr: ALERTS, eval_time: 7h, exp_samples: []}

  - interval: 1m
    input_series:
      - {series: 'paceline_workers_wanted{run="bad"}', values: "4x20"}
      - {series: 'paceline_workers_serving{run="bad"}', values: "4x4 3x15"}
      - {series: 'paceline_workers_faulty{run="bad_by_dns"}', values: "1x20"}
      - {series: 'paceline_workers_wanted{run="replaced"}', values: "4x20"}
      - {series: 'paceline_workers_serving{run="replaced"}', values: "4x14 3x5"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PacelineWorkerDown", run="bad"}', value: 1}
          - {labels: '{alertname="PacelineWorkerDown", run="bad_by_dns"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'paceline_restarts_total{run="bad", role="trainer"}', values: "0x9 1x4 2x4 3x10"}
      - {series: 'paceline_restarts_total{run="twice", role="trainer"}', values: "7x9 8x4 9x15"}
    promql_expr_test:
      - expr: count by (alertname, run, role) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="PacelineRestarting", run="bad", role="trainer"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'paceline_step_mismatch{run="bad"}', values: "NaN NaN 0 0.002x116 0.002+0.001x60"}
      - {series: 'paceline_step_mismatch{run="bad_from_the_start"}', values: "_x150 0.2x30"}
      - {series: 'paceline_step_mismatch{run="level"}', values: "0.03x180"}
      - {series: 'paceline_step_mismatch{run="tiny"}', values: "0.0001x120 0.001x60"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="PacelineMismatchRising", run="bad"}', value: 1}
          - {labels: '{alertname="PacelineMismatchRising", run="bad_from_the_start"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'paceline_groups_total{run="bad", outcome="no_signal"}', values: "0+19x60"}
      - {series: 'paceline_groups_total{run="bad", outcome="trained"}', values: "0+1x60"}
      - {series: 'paceline_groups_total{run="hard", outcome="no_signal"}', values: "0+16x60"}
      - {series: 'paceline_groups_total{run="hard", outcome="trained"}', values: "0+4x60"}
      - {series: 'paceline_groups_total{run="paused", outcome="no_signal"}', values: "50x60"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples: [{labels: '{alertname="PacelineNoSignal", run="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'paceline_episodes_total{run="bad", split="train", env="a"}', values: "0+10x30"}
      - {series: 'paceline_episode_errors_total{run="bad", split="train", env="a"}', values: "0+2x30"}
      - {series: 'paceline_episodes_total{run="bad", split="train", env="b"}', values: "0+1000x30"}
      - {series: 'paceline_episode_errors_total{run="bad", split="train", env="b"}', values: "0+50x30"}
    promql_expr_test:
      - expr: count by (alertname, run, env) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{alertname="PacelineEpisodeErrors", run="bad", env="a"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'paceline_disk_size_bytes{run="bad"}', values: "1000x60"}
      - {series: 'paceline_disk_free_bytes{run="bad"}', values: "40x60"}
      - {series: 'paceline_disk_size_bytes{run="bad_soon"}', values: "1000x60"}
      - {series: 'paceline_disk_free_bytes{run="bad_soon"}', values: "240-1x60"}
      - {series: 'paceline_disk_size_bytes{run="steady"}', values: "1000x60"}
      - {series: 'paceline_disk_free_bytes{run="steady"}', values: "100x60"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="PacelineDiskLow", run="bad"}', value: 1}
          - {labels: '{alertname="PacelineDiskLow", run="bad_soon"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'paceline_runner_event_loop_lag_seconds_sum{run="bad", runner="1"}', values: "0+45x20"}
      - {series: 'paceline_runner_event_loop_lag_seconds_sum{run="busy", runner="0"}', values: "0+15x20"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="PacelineRunnerBlocked", run="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'paceline_groups_waiting_for_teacher{run="bad"}', values: "4x20"}
      - {series: 'paceline_groups_waiting_for_teacher{run="restarted"}', values: "0x14 4x5"}
    promql_expr_test:
      - expr: count by (alertname, run) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="PacelineTeacherDown", run="bad"}', value: 1}]
