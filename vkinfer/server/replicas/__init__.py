"""`vkinfer serve --replicas`: one HTTP server before several copies of its models, which Ray Serve runs.

The server's own process keeps all that must hold across replicas: keys, limits, the log and the stored responses. Its
`Relay` sends each request that needs a model through Ray to a `Replica`, which answers it with the usual routes.
"""
