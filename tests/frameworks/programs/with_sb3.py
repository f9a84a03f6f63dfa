import os
import signal

import ale_py  # noqa: F401  It registers its games.
import gymnasium as gym
import numpy as np
import torch._dynamo  # noqa: F401  The first optimizer imports it, which takes seconds in each process.
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

import tune_resume
from tests.frameworks.harness import mark_step
from tests.frameworks.programs.doc_section import run_snippet
from tune_resume import Loop, ResumableTrainable

TIMESTEPS = 32  # in one step
COMMON = {"seed": 0, "policy_kwargs": {"net_arch": [8]}}
ON_POLICY = {**COMMON, "n_steps": 16, "batch_size": 16, "n_epochs": 1}
OFF_POLICY = {**COMMON, "buffer_size": 100, "learning_starts": 20, "batch_size": 8, "train_freq": 8}
FORKED = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}


class CountsSteps(vec_env.VecEnvWrapper):
    """A user's own wrapper, whose state changes the rewards."""

    steps = 0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.steps += 1
        return observations, rewards + self.steps % 3, dones, infos


class RandomGravity(gym.Wrapper):
    """Changes MuJoCo's model at each reset, and keeps a view of its data."""

    def __init__(self, env):
        super().__init__(gym.wrappers.TimeLimit(env, 20))
        self.positions = env.unwrapped.data.qpos

    def reset(self, **options):
        result, model = super().reset(**options), self.unwrapped.model
        model.opt.gravity[2] = -self.np_random.uniform(8, 12)
        model.opt.timestep = self.np_random.uniform(0.009, 0.011)
        model.body_mass[1] *= 1.01
        return result

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.positions[2], *rest


def atari(**options):
    game = {"obs_type": "ram", "frameskip": 1, "repeat_action_probability": 0.0}
    return make_vec_env("ALE/Pong-v5", 2, seed=0, env_kwargs=game, wrapper_class=MaxAndSkipEnv, **options)


def build(name, lr=0.01):
    match name:
        case "ppo":
            env = vec_env.VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
            return PPO("MlpPolicy", env, lr, **ON_POLICY)
        case "a2c":
            env = vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2)
            env = vec_env.VecCheckNan(CountsSteps(vec_env.VecFrameStack(vec_env.VecMonitor(env), 2)))
            return A2C("MlpPolicy", env, lr, n_steps=8, **COMMON)
        case "dqn":
            model = DQN("MlpPolicy", "CartPole-v1", lr, target_update_interval=24, **OFF_POLICY)
            model.exploration_schedule = lambda _: max(0.05, 1 - model.num_timesteps / 100)
            return model
        case "sac":
            noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.1))
            env = vec_env.VecNormalize(make_vec_env("Pendulum-v1", 2, seed=0))
            return SAC("MlpPolicy", env, lr, action_noise=noise, use_sde=True, **OFF_POLICY)
        case "her":
            env = BitFlippingEnv(5, max_steps=5)
            return DQN("MultiInputPolicy", env, lr, replay_buffer_class=HerReplayBuffer, **OFF_POLICY)
        case "subproc":
            env = vec_env.VecNormalize(make_vec_env("CartPole-v1", 2, seed=0, **FORKED))
            return PPO("MlpPolicy", env, lr, **ON_POLICY)
        case "forkserver":
            env = make_vec_env("CartPole-v1", 1, seed=0, vec_env_cls=vec_env.SubprocVecEnv)
            return PPO("MlpPolicy", env, lr, **ON_POLICY)
        case "mujoco":
            return PPO("MlpPolicy", RandomGravity(gym.make("Ant-v5")), lr, **ON_POLICY)
        case "subproc mujoco":
            return PPO("MlpPolicy", make_vec_env("Hopper-v5", 2, seed=0, **FORKED), lr, **ON_POLICY)
        case "atari" | "subproc atari":
            return PPO("MlpPolicy", atari(**(FORKED if "subproc" in name else {})), lr, **ON_POLICY)
        case "normalized atari":
            return PPO("MlpPolicy", vec_env.VecNormalize(atari()), lr, **ON_POLICY)
    raise ValueError(name)


def train(config):
    if config.get("register"):
        run_snippet("Simulators", config["records"])
    model = build(config["model"])
    for step in Loop(config["folder"], model=model, not_saved=config.get("not_saved", ())).steps(5):
        mark_step(config, step)
        model.learn(TIMESTEPS, reset_num_timesteps=False)
    return {
        "weights": model.policy.state_dict(),
        "observation": model._last_obs,
        "episodes": [(episode["r"], episode["l"]) for episode in model.ep_info_buffer],
        "timesteps": model.num_timesteps,
        "observed": model.get_vec_normalize_env() and model.get_vec_normalize_env().obs_rms.count,
    }


def with_callback_and_logger(config):
    model = PPO("MlpPolicy", "CartPole-v1", **ON_POLICY)
    model.set_logger(configure(config["records"], ["stdout", "csv"]))
    callback = EvalCallback(make_vec_env("CartPole-v1", seed=1), eval_freq=24, n_eval_episodes=1)
    scores = []
    for step in Loop(config["folder"], model=model, callback=callback, scores=scores).steps(5):
        mark_step(config, step)
        model.learn(TIMESTEPS, callback, reset_num_timesteps=False)
        scores.append(callback.last_mean_reward)
    return [model.policy.state_dict(), scores, callback.best_mean_reward, callback.n_calls]


def load_policy(checkpoint, name):
    """The weights, from a load of the policy alone and from one of the whole model."""
    policy, model = build(name).policy, build(name)
    tune_resume.load(checkpoint, **{"model.policy": policy})
    tune_resume.load(checkpoint, model=model, allow_pickle="mujoco" in name)
    if normalizer := model.get_vec_normalize_env():
        assert normalizer.obs_rms.count > TIMESTEPS
    return [policy.state_dict(), model.policy.state_dict()]


class Train(ResumableTrainable):
    def setup(self, config):
        self.model = build(config["model"], config["lr"])

    def step(self):
        mark_step(self.config, self.iteration)
        self.model.learn(TIMESTEPS, reset_num_timesteps=False)
        return {"loss": sum(weight.double().abs().sum().item() for weight in self.model.policy.parameters())}

    def cleanup(self):
        self.model.env.close()


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.rand(4).astype(np.float32)  # the worker's global generator


def short_episodes(length):
    def make():
        np.random.seed(length)
        return Noisy(gym.make("CartPole-v1", max_episode_steps=length))

    return make


def gymnasium_loop(config):
    """Episodes of 2 and 3 steps, so that some checkpoints fall between an episode's end and its reset."""
    options = {"shared_memory": config["shared_memory"], "context": "fork"}
    envs = gym.vector.AsyncVectorEnv([short_episodes(2), short_episodes(3)], **options)
    envs = gym.wrappers.vector.NormalizeObservation(gym.wrappers.vector.RecordEpisodeStatistics(envs))
    envs.action_space.seed(0)
    seen = [envs.reset(seed=0)[0]]
    for step in Loop(config["folder"], envs=envs, seen=seen).steps(8):
        mark_step(config, step)
        seen.append(envs.step(envs.action_space.sample())[:4])
    return seen


def misuse(folder):
    """The error of each way in which a step can leave a vector env unsavable."""

    def make_late(loop, envs):
        loop.state["late"] = make_vec_env("CartPole-v1", **FORKED)

    def leave_pending(loop, envs):
        envs.step_async(np.zeros(1, int))

    def kill_worker(loop, envs):
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        envs.processes[0].join()

    def close(loop, envs):
        envs.close()

    errors = {}
    for action in (make_late, leave_pending, kill_worker, close):
        envs = make_vec_env("CartPole-v1", **FORKED)
        envs.reset()
        loop = Loop(f"{folder}/{action.__name__}", envs=envs)
        try:
            for _ in loop.steps(1):
                action(loop, envs)
        except tune_resume.TuneResumeError as error:
            errors[action.__name__] = f"{type(error).__name__}: {error}"
    return errors


def late_wrapper(config):
    """A wrapper that a step makes has no object from setup to be restored into."""
    loop = Loop(config["folder"])
    for step in loop.steps(5):
        mark_step(config, step)
        if step == 0:
            env = loop.state["env"] = vec_env.VecNormalize(
                CountsSteps(vec_env.VecMonitor(make_vec_env("CartPole-v1", seed=0)))
            )
            env.reset()
        for _ in range(10):
            result = loop.state["env"].step(np.ones(1, int))
    return [result[:3], loop.state["env"].steps]


def falling_box(config):
    import pybullet
    from pybullet_utils.bullet_client import BulletClient

    world = BulletClient(pybullet.DIRECT)

    def add_bodies():
        world.resetSimulation()
        world.setGravity(0, 0, -10)
        world.createMultiBody(0, world.createCollisionShape(pybullet.GEOM_PLANE))
        box = world.createCollisionShape(pybullet.GEOM_BOX, halfExtents=[0.5] * 3)
        world.createMultiBody(1, box, basePosition=[0, 0, 1], baseOrientation=[0.2, 0.1, 0, 0.97])

    if not config["rebuilds"]:
        add_bodies()
    for step in Loop(config["folder"], world=world).steps(5):
        mark_step(config, step)
        if config["rebuilds"]:
            add_bodies()
        for _ in range(40):
            world.stepSimulation()
    return world.getBasePositionAndOrientation(1)
