"""A server's replicas, as its routes see them."""

from abc import abstractmethod
from collections.abc import AsyncGenerator

from vkinfer.server.catalog import Catalog
from vkinfer.server.errors import ApiError
from vkinfer.server.replicas.job import Job, Part


class ReplicaLost(ApiError):
    def __init__(self) -> None:
        super().__init__(503, "The replica that had this request has failed. Send the request again.")


class Fleet(Catalog):
    running: int
    """How many replicas take requests."""

    @property
    def status(self) -> str:
        return super().status if self.running or self.failure else "no replica"

    @abstractmethod
    def answer(self, job: Job, conversation: str) -> AsyncGenerator[Part]:
        """Jobs of one conversation go to one replica while that has room. Closing it early cancels the job."""

    @abstractmethod
    async def metrics(self) -> dict[int, str]:
        """What each replica that runs would answer to `/metrics`, by its rank."""
