"""The promise, spelled out: stock PyTorch, with gradients averaged as each backward pass ends.

It shares no code with bytesched's transports. Values travel pickled, on a communicator of its own.

    with Reference() as plain:
        optimizer = plain.wrap(torch.optim.SGD(...), model)  # in place of ScheduledOptimizer
"""

import contextlib
import copy
import functools
import pickle
import time
import types
import weakref

import numpy as np
import torch

import bytesched


@functools.cache
def communicator():
    bytesched.init()
    from mpi4py import MPI

    return MPI.COMM_WORLD.Dup()


def finish(request):
    while not request.Test():  # a blocking call would spin, and ranks may outnumber cores
        time.sleep(1e-4)


def allgather(value):
    """Every rank's `value`, in rank order."""
    comm, data = communicator(), pickle.dumps(value)
    size, sizes = np.array([len(data)]), np.empty(comm.size, int)
    finish(comm.Iallgather(size, sizes))
    everything = np.empty(sizes.sum(), np.uint8)
    finish(comm.Iallgatherv(data, [everything, sizes]))
    return [pickle.loads(part) for part in np.split(everything, sizes.cumsum()[:-1])]


def pack(tensor):
    """A tensor as plain data, which pickles far faster."""
    if tensor is None:
        return None
    dense = tensor.detach().to_dense().resolve_conj().cpu()
    data = np.from_dlpack(dense.reshape(-1).contiguous().view(torch.uint8)).tobytes()
    return data, dense.dtype, dense.shape, tensor.is_sparse and tensor.sparse_dim()


def unpack(packed):
    data, dtype, shape, _ = packed
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def overwrite(tensors, packed):
    for tensor, value in zip(tensors, packed, strict=True):
        if value[2] == tensor.shape and value != pack(tensor):
            tensor.data.copy_(unpack(value))


class Reference:
    def __init__(self):
        self.rank, self.size = communicator().rank, communicator().size
        self.wrapped = []  # weak references to optimizers, with their models
        self.known = {}  # parameters, by id
        self.reached = set()  # the ids of those that a pass has reached since the last round
        self.averaged_in = {}  # for each of them, the last round for which some rank's pass did
        self.depth = self.no_sync_depth = self.rounds = 0

    def __enter__(self):
        self.stock_backward, torch.autograd.backward = torch.autograd.backward, self.backward
        return self

    def __exit__(self, *_):
        torch.autograd.backward = self.stock_backward

    def wrap(self, optimizer, model=None, **_settings):
        """Take rank 0's values, and give `optimizer` the methods that ScheduledOptimizer adds."""
        self.wrapped.append((weakref.ref(optimizer), model))
        self.take_state(optimizer, model, 0)
        stock_step, stock_add = optimizer.step, optimizer.add_param_group
        stepped_at = [self.rounds]

        @functools.wraps(stock_step)
        def step(_, closure=None, **options):
            if closure is not None:
                result = stock_step(self.averaging(optimizer, closure), **options)
            else:
                latest = max(self.averaged_in.get(id(param), 0) for param in own(optimizer))
                if latest <= stepped_at[0] or self.unsent:  # set by hand, or under no_sync
                    self.average()
                result = stock_step(**options)
            stepped_at[0] = self.rounds
            return result

        def add_param_group(group):
            stock_add(group)
            self.take_values([p for p in own(optimizer) if id(p) not in self.known], 0)

        optimizer.step = types.MethodType(step, optimizer)
        optimizer.add_param_group = add_param_group
        optimizer.clip_grad_norm_ = lambda *args, **options: torch.nn.utils.clip_grad_norm_(
            own(optimizer), *args, **options
        )
        optimizer.no_sync, optimizer.join = self.no_sync, self.join
        optimizer.synchronize = lambda: None
        self.unsent = False
        return optimizer

    def take_values(self, params, root, buffers=()):
        self.known.update((id(param), param) for param in params)
        tensors = [*params, *buffers]
        overwrite(tensors, allgather([pack(t) for t in tensors if self.rank == root])[root])

    def take_state(self, optimizer, model, root):
        modules = torch.nn.ModuleList([model])
        self.take_values([*modules.parameters(), *own(optimizer)], root, modules.buffers())
        state = allgather(optimizer.state_dict() if self.rank == root else None)[root]
        if self.rank != root:
            for group, theirs in zip(optimizer.param_groups, state["param_groups"], strict=True):
                for name in theirs.keys() - {"params"}:
                    if not torch.is_tensor(group.get(name)):
                        group[name] = copy.deepcopy(theirs[name])
            params = own(optimizer)
            optimizer.state.clear()
            optimizer.state.update({params[i]: value for i, value in state["state"].items()})

    def buffers(self):
        return list(torch.nn.ModuleList(model for _, model in self.wrapped).buffers())

    def backward(self, *args, **options):
        self.depth += 1
        hooks = [
            param.register_post_accumulate_grad_hook(lambda p: self.reached.add(id(p)))
            for param in self.params()
            if param.requires_grad
        ]
        try:
            self.stock_backward(*args, **options)
        finally:
            for hook in hooks:
                hook.remove()
            self.depth -= 1
            if not self.depth and self.wrapped:
                self.unsent = True
                if not self.no_sync_depth:
                    self.average()

    def params(self):
        for optimizer, _ in self.wrapped:  # the script may have added to the groups directly
            self.known.update((id(p), p) for p in (own(optimizer()) if optimizer() else ()))
        return list(self.known.values())

    def average(self):
        params = self.params()
        reached = [index for index, param in enumerate(params) if id(param) in self.reached]
        mine = [pack(param.grad) for param in params], [pack(b) for b in self.buffers()], reached
        active = [theirs for theirs in allgather(mine) if theirs is not None]
        for param, *parts in zip(params, *(grads for grads, *_ in active), strict=True):
            if parts := [part for part in parts if part is not None]:
                self.set_mean(param, parts)
        overwrite(self.buffers(), active[0][1])
        self.rounds, self.unsent, self.reached = self.rounds + 1, False, set()
        self.averaged_in |= {id(params[i]): self.rounds for *_, theirs in active for i in theirs}

    def set_mean(self, param, parts):
        dtype = parts[0][1]
        wide = torch.promote_types(dtype, torch.float32)
        mean = (sum(unpack(part).to(wide) for part in parts) / self.size).to(param.device, dtype)
        if all(part[3] for part in parts):
            param.grad = mean.to_sparse(parts[0][3])
        elif param.grad is None or param.grad.is_sparse:
            param.grad = torch.empty_like(param, dtype=dtype).copy_(mean)
        else:
            param.grad.data.copy_(mean)

    def averaging(self, optimizer, closure):
        def averaged():
            loss = closure()
            if type(optimizer) is not torch.optim.LBFGS:
                return loss
            return torch.full_like(loss, sum(allgather(loss.item())) / self.size)

        return averaged

    @contextlib.contextmanager
    def no_sync(self):
        self.no_sync_depth += 1
        try:
            yield
        finally:
            self.no_sync_depth -= 1

    @contextlib.contextmanager
    def join(self):
        yield
        missed = 0
        while any(theirs is not None for theirs in allgather(None)):
            missed += 1
        everyone = allgather(missed)
        for optimizer, model in self.wrapped:
            self.take_state(optimizer(), model, everyone.index(0))


def own(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]
