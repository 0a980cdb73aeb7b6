"""How a call to the server fails."""


class ServerError(RuntimeError):
    """The server cannot be reached, or it refused a request for another reason than a bad image."""


class Unavailable(ServerError):
    """The same call may succeed later."""


class Oversized(ServerError):
    """The request is over a size limit of the server, or of a proxy before it."""


class Overloaded(Unavailable):
    """The server works, but has no room for the request just now."""


class QueueFull(Overloaded):
    """The request was turned away because too many others wait."""


class NotReady(Unavailable):
    """The server answers, but it or the model is starting or stopping."""


class Missing(ServerError):
    """The server lacks a model or a region. If it once had it, it may have restarted since."""


class TimedOut(ServerError):
    """The server has not answered in the time that was allowed."""
