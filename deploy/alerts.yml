# Prometheus alert rules. Scrape the workers of one installation under one job.
# Every worker reports the same figures from Redis, so those take `max`, and a worker's own take `sum`.
groups:
  - name: juggler-ranking
    rules:
      - alert: JugglerAbsent
        expr: >
          group by (job) (present_over_time(juggler_ready[1d])) unless group by (job) (juggler_ready)
          or absent_over_time(juggler_ready[1d])
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker of this installation can be scraped, so searches may be going unanswered.

      - alert: JugglerWorkerStuck
        expr: juggler_healthy == 0 or juggler_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A worker has lost Kafka, or ranks nothing while searches wait. Its log says which.

      - alert: JugglerLag
        expr: sum by (job) (juggler_lag_searches) > 10 + 5 * sum by (job) (rate(juggler_searches_total[2m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: More than five seconds of searches wait. Add workers, up to one for each partition.

      - alert: JugglerBadInput
        expr: max by (job) (juggler_bad_input_alarm) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Most searches are dead letters. Was a producer just deployed?

      - alert: JugglerDeadLetters
        expr: >
          sum by (job) (rate(juggler_dead_letters_total[10m]))
          > 0.001 * sum by (job) (rate(juggler_searches_total[10m]))
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Over one search in a thousand gets no ranking. `juggler tail dead-letters` says why.

      - alert: JugglerFallbacks
        expr: sum by (job) (increase(juggler_model_failures_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The model failed on searches, which got default weights. See the log, and `juggler models rollback`.

      - alert: JugglerDrift
        expr: max by (job) (juggler_problem{code="drift"}) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Input fields are missing or far outside training, so searches get default weights. `juggler status` names them.

  - name: juggler-learning
    rules:
      - alert: JugglerFloorBroken
        expr: max by (job, severity) (juggler_problem{code="floor_broken"}) == 1
        annotations:
          summary: A metric is clearly under its floor in live traffic. `juggler status` says whether the model was rolled back.

      - alert: JugglerSampleRatioMismatch
        expr: max by (job) (juggler_problem{code="sample_ratio_mismatch"}) == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The arms do not have their configured sizes, so live lift and the guardrail cannot be trusted.

      - alert: JugglerModelOld
        expr: max by (job, policy) (juggler_model_age_seconds) > 3 * 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The active model is over three days old. `juggler models list` says why none replaced it.

      - alert: JugglerNoModel
        expr: max by (job, policy) (juggler_model_info{model="none"}) == 1
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: A worker has served default weights for a day. `juggler status` gives the last gate result or rollback.

      - alert: JugglerRetrainingFails
        expr: >
          max by (job) (increase(juggler_retrainings_total{status="failed"}[3h])) > 1.5
          or max by (job) (increase(juggler_retrainings_total{status="failed"}[2d])) > 0
          unless max by (job) (increase(juggler_retrainings_total{status!="failed"}[2d])) > 0
        labels: { severity: warning }
        annotations:
          summary: Retrainings keep failing. `juggler status` gives the reason.

      - alert: JugglerOutcomesUnjoined
        expr: >
          max by (job) (sum by (job, instance) (rate(juggler_outcomes_total{result=~"unmatched|unknown_item|invalid"}[1h])))
          > 0.25 * max by (job) (rate(juggler_outcomes_total{result="joined"}[1h]))
          and max by (job) (juggler_traffic_ratio) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Under 80% of outcomes join their search. Compare the ids and types in both topics.

      - alert: JugglerOutcomesStopped
        expr: >
          max by (job) (increase(juggler_outcomes_total[1h])) == 0
          and sum by (job) (increase(juggler_searches_total[1h])) > 1000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Searches arrive and outcomes do not, so the journal records that nobody clicks.

      - alert: JugglerJournalBehind
        expr: max by (job) (juggler_journal_delay_seconds) > 600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The journal is over ten minutes behind Kafka. Is Redis full, or does no worker learn?

      - alert: JugglerRedisDown
        expr: min by (job) (juggler_redis_up) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A worker cannot reach Redis. Ranking continues, but learning and swaps wait.

      # The excluded codes have a rule of their own above.
      - alert: JugglerProblem
        expr: >
          max by (job, code, severity) (juggler_problem{code!~"bad_input|dead_letters|drift|floor_broken|journal_behind|kafka_disconnected|model_failures|redis_unavailable|registry_unavailable|retraining_failed|sample_ratio_mismatch|unmatched_outcomes|worker_stalled"}) == 1
        for: 15m
        annotations:
          summary: "`juggler status` reports the problem {{ $labels.code }}, and says what to do."
