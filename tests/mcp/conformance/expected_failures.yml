# The scenarios that need a part of the protocol that Flask-SolidLoop leaves out.
server:
  # Logging and subscriptions
  - logging-set-level
  - resources-subscribe
  - resources-unsubscribe
  - tools-call-with-logging
  - server-stateless:sep-2575-server-no-log-without-loglevel
  # Sampling and roots
  - tools-call-sampling
  - input-required-result-basic-list-roots
  - input-required-result-basic-sampling
  - input-required-result-capability-check
  - input-required-result-multiple-input-requests
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400
client: []
