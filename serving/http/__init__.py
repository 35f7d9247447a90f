"""The HTTP server. `server.run_server` starts it; its routes call `service.InferenceService`."""
