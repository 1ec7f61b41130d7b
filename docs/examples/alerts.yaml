# Alert rules for the metrics of `diloco metrics`. List this file under `rule_files` in prometheus.yml, and name the
# scrape job `diloco`. Lengthen the times if your steps or checkpoints take minutes.
groups:
  - name: diloco
    rules:
      - alert: DilocoIsNotScraped
        expr: up{job="diloco"} == 0
        for: 5m
        annotations:
          summary: "{{ $labels.instance }} does not answer. `diloco metrics` exits if it cannot read the run for long."
      - alert: DilocoRunIsDown
        expr: diloco_state{state=~"failed|interrupted"} == 1
        for: 1m
        annotations:
          summary: "{{ $labels.run }} is {{ $labels.state }}. Its machines may still be billed."
      - alert: DilocoRunHasStalled
        expr: changes(diloco_tokens[15m]) == 0 and on (run) diloco_state{state="running"} == 1
        for: 15m
        annotations:
          summary: "{{ $labels.run }} takes no steps."
      - alert: DilocoIslandWasLost
        expr: increase(diloco_island_lost_total[10m]) > 0
        annotations:
          summary: "{{ $labels.run }} has lost {{ $labels.island }} within the last 10 minutes."
      - alert: DilocoIslandStaysAway
        expr: max by (run, island) (diloco_island_state{state=~"lost|starting"}) == 1 and on (run) diloco_state{state="running"} == 1
        for: 20m
        annotations:
          summary: "{{ $labels.island }} of {{ $labels.run }} has not trained for 20 minutes."
      - alert: DilocoIslandIsFaulty
        expr: increase(diloco_island_faulty_total[1h]) > 0
        annotations:
          summary: "{{ $labels.island }} of {{ $labels.run }} has computed wrong numbers."
      - alert: DilocoIslandStraggles
        expr: diloco_island_straggling
        for: 10m
        annotations:
          summary: "{{ $labels.island }} of {{ $labels.run }} is slow. The likely cause: {{ $labels.cause }}."
      - alert: DilocoRunWasRolledBack
        expr: increase(diloco_rollbacks_total[1h]) > 0
        annotations:
          summary: "{{ $labels.run }} has diverged, and has gone back to a checkpoint."
      - alert: DilocoCheckpointIsOld
        expr: diloco_checkpoint_age_seconds > 3600 and on (run) diloco_state{state="running"} == 1
        for: 10m
        annotations:
          summary: "{{ $labels.run }} has saved nothing for an hour."
