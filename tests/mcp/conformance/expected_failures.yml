# The scenarios that need a part of the protocol that Flask-SolidLoop leaves out.
server:
  # Logging and subscriptions
  - logging-set-level
  - resources-subscribe
  - resources-unsubscribe
  - tools-call-with-logging
  - server-stateless:sep-2575-server-no-log-without-loglevel
  # Streams from the server
  - tools-call-with-progress
  # Asking the client for something: sampling, elicitation and roots
  - elicitation-sep1034-defaults
  - elicitation-sep1330-enums
  - tools-call-elicitation
  - tools-call-sampling
  - input-required-result-basic-elicitation
  - input-required-result-basic-list-roots
  - input-required-result-basic-sampling
  - input-required-result-capability-check
  - input-required-result-ignore-extra-params
  - input-required-result-missing-input-response
  - input-required-result-multi-round
  - input-required-result-multiple-input-requests
  - input-required-result-non-tool-request
  - input-required-result-request-state
  - input-required-result-result-type
  - input-required-result-tampered-state
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400
  - server-stateless:sep-2575-http-server-no-independent-requests-on-stream
client:
  # Elicitation
  - elicitation-sep1034-client-defaults
