version: v2
lint:
  use: [STANDARD, COMMENT_RPC, COMMENT_SERVICE]
  # The service is called `Engine`.
  except: [SERVICE_SUFFIX]
breaking:
  use: [WIRE_JSON]
