"""Reinforcement learning: workers play Gymnasium's CartPole, and a learner sends new weights every second."""

from __future__ import annotations

import copy
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from crowd import Crowd, Step, fork, tell
from torch import nn

UPDATES = 4
DISCOUNT = 0.98
Episode = tuple[Any, list[int]]


class Training:
    def __init__(self) -> None:
        self.policy = nn.Sequential(
            nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
        )
        self.policy.eval()
        # Workers with copies of their own load these when the version changes.
        self.published = copy.deepcopy(self.policy).share_memory()
        self.version, self.episodes = fork.RawValue("q"), fork.Queue()

    def own_copy(self, device: str) -> Callable[[Any], Any]:
        policy, loaded = self.policy.to(device), 0

        def act(observation: Any) -> Any:
            nonlocal loaded
            if loaded != self.version.value:
                loaded = self.version.value
                policy.load_state_dict(self.published.state_dict())
            return policy(torch.from_numpy(observation).to(device)).cpu().numpy()

        return act

    def player(self, policy: Callable[[Any], Any]) -> Step:
        """It hands in one episode for each version of the weights."""
        self.episodes.cancel_join_thread()
        game = gymnasium.make("CartPole-v1")
        seen, actions, reported = [game.reset(seed=random.getrandbits(32))[0]], [], -1
        version = self.version.value

        def step() -> None:
            nonlocal seen, actions, reported, version
            left, right = policy(seen[-1]).tolist()
            actions.append(int(random.random() * (1 + math.exp(left - right)) < 1))
            observation, _, has_fallen, is_over, _ = game.step(actions[-1])
            if not (has_fallen or is_over):
                return seen.append(observation)
            if reported != version:
                self.episodes.put((np.stack(seen), actions))
            seen, actions, reported, version = [game.reset()[0]], [], version, self.version.value

        return step

    def learn(self, episodes: list[Episode]) -> None:
        """One step of REINFORCE, of a fixed length."""
        seen = torch.from_numpy(np.concatenate([seen for seen, _ in episodes]))
        actions = torch.tensor([action for _, actions in episodes for action in actions])
        returns = torch.cat([1 - DISCOUNT ** torch.arange(len(each), 0, -1) for _, each in episodes])
        with torch.enable_grad():
            surprise = nn.functional.cross_entropy(self.policy(seen), actions, reduction="none")
            gradients = torch.autograd.grad(
                surprise @ (returns - returns.mean()), list(self.policy.parameters())
            )
        length = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for weights, gradient in zip(self.policy.parameters(), gradients):
            weights -= 0.2 * gradient / length

    def step_of(self, order: Any) -> Step:
        """In a worker. The order is a proxy, or the device for a copy of its own."""
        return self.player(self.own_copy(order) if isinstance(order, str) else order)

    def train(self, crowd: Crowd, setup: str) -> None:
        target = self.published
        order: Any = "cpu" if setup == "cpu" else "cuda"
        if setup == "shared":
            import gpuslice

            order = target = gpuslice.share(self.policy)
        crowd.start(("cartpole", order))
        crowd.await_all()
        lengths, due = [], time.monotonic()
        for _ in range(UPDATES):
            due += 1
            time.sleep(max(due - time.monotonic(), 0))
            crowd.sample()
            episodes = [self.episodes.get() for _ in range(max(self.episodes.qsize(), 1))]
            lengths.append(statistics.mean(len(actions) for _, actions in episodes))
            self.learn(episodes)
            target.load_state_dict(self.policy.state_dict())
            self.version.value += 1
        tell("cartpole", setup, rate=crowd.rate(-UPDATES), first_length=lengths[0], last_length=lengths[-1])
        crowd.stop()
