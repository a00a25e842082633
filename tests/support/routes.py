"""Lists an application's routes, those that its OpenAPI page leaves out too."""


def routes_of(router):
    """Each as `METHOD /path`."""
    found = set()
    for route in router.routes:
        if inner := getattr(route, "original_router", None):
            found |= routes_of(inner)
        else:
            found |= {f"{method} {route.path}" for method in route.methods}
    return found
