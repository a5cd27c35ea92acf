# These expect one job for the control nodes and one for the enforcers of each policy, with "pawlgate" in its name.
# To make links of the runbook_url annotations, put the address of your copy of the docs before them.
groups:
  - name: pawlgate-nodes
    rules:
      - alert: PawlgateNodeDown
        expr: up{job=~".*pawlgate.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          runbook_url: docs/runbook.md#pawlgatenodedown

      - alert: PawlgateNoControlNodes
        expr: absent(pawlgate_control_quorum)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No control node reports"
          runbook_url: docs/runbook.md#pawlgatenocontrolnodes

      - alert: PawlgateNoEnforcers
        expr: absent(pawlgate_enforcer_ledger_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No enforcer reports"
          runbook_url: docs/runbook.md#pawlgatenoenforcers

      - alert: PawlgateNoQuorum
        expr: max by (job) (pawlgate_control_quorum) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The control nodes have no quorum"
          runbook_url: docs/runbook.md#pawlgatenoquorum

      - alert: PawlgateControlNodeCutOff
        expr: pawlgate_control_quorum == 0 and on (job) pawlgate_control_quorum == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is cut off from the quorum"
          runbook_url: docs/runbook.md#pawlgatecontrolnodecutoff

      - alert: PawlgateEnforcerCutOff
        expr: pawlgate_enforcer_control_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no control node, and will miss a halt"
          runbook_url: docs/runbook.md#pawlgateenforcercutoff

      - alert: PawlgatePolicyBehind
        expr: pawlgate_enforcer_policy_version < on (job) group_left max by (job) (pawlgate_enforcer_policy_version)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is still on version {{ $value }} of its policy"
          runbook_url: docs/runbook.md#pawlgatepolicybehind

  - name: pawlgate-stores
    rules:
      - alert: PawlgateLedgerDown
        expr: count by (job) (pawlgate_enforcer_ledger_up == 0)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Redis does not answer {{ $value }} enforcer(s)"
          runbook_url: docs/runbook.md#pawlgateledgerdown

      - alert: PawlgateLedgerLostWrites
        expr: max by (job) (pawlgate_enforcer_ledger_lost) == 1
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost writes, and calls that are not reads need approval"
          runbook_url: docs/runbook.md#pawlgateledgerlostwrites

      - alert: PawlgateStoreDown
        expr: pawlgate_control_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Postgres does not answer {{ $labels.instance }}"
          runbook_url: docs/runbook.md#pawlgatestoredown

      # A spool that has been neither empty nor smaller for a while. A busy one is never empty, but goes up and down.
      - alert: PawlgateRecordsNotStored
        expr: min_over_time(pawlgate_control_spool_bytes[5m]) > 0 and resets(pawlgate_control_spool_bytes[5m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Postgres takes no records from {{ $labels.instance }}"
          runbook_url: docs/runbook.md#pawlgaterecordsnotstored

      - alert: PawlgateSpoolFilling
        expr: |
          pawlgate_enforcer_spool_bytes > pawlgate_enforcer_spool_limit_bytes / 4
            or pawlgate_control_spool_bytes > pawlgate_control_spool_limit_bytes / 4
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanize1024 }}B of records wait at {{ $labels.instance }}"
          runbook_url: docs/runbook.md#pawlgatespoolfilling

  - name: pawlgate-calls
    rules:
      - alert: PawlgateCallsUnavailable
        expr: |
          sum by (job) (rate(pawlgate_calls_total{pawlgate_code="unavailable"}[5m]))
            / sum by (job) (rate(pawlgate_calls_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls are refused as unavailable"
          runbook_url: docs/runbook.md#pawlgatecallsunavailable

      - alert: PawlgateUpstreamFailing
        expr: |
          sum by (job, gen_ai_tool_name) (
            rate(mcp_client_operation_duration_seconds_count{job=~".*pawlgate.*", error_type=~"upstream_failed|outcome_unknown"}[5m])
          ) / sum by (job, gen_ai_tool_name) (rate(mcp_client_operation_duration_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.gen_ai_tool_name }} fail"
          runbook_url: docs/runbook.md#pawlgateupstreamfailing

      - alert: PawlgateBreakerOpen
        expr: max by (job) (pawlgate_control_breakers_open) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} breaker(s) are not closed"
          runbook_url: docs/runbook.md#pawlgatebreakeropen

      - alert: PawlgateHaltInForce
        expr: max by (job) (pawlgate_control_halts) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "A halt has been in force for an hour"
          runbook_url: docs/runbook.md#pawlgatehaltinforce

      - alert: PawlgateManyUnauthenticated
        expr: sum by (job) (rate(pawlgate_unauthenticated_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep coming without a good token"
          runbook_url: docs/runbook.md#pawlgatemanyunauthenticated
