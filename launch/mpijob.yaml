# Two workers of one GPU each, for Kubeflow's MPI operator. Build launch/Dockerfile, push the image
# to a registry that the cluster can read, name it twice below, and `kubectl apply -f` this file.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: bytesched-train
spec:
  mpiImplementation: MPICH
  slotsPerWorker: 1 # ranks on each worker: keep it equal to the GPU limit below
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          terminationGracePeriodSeconds: 300 # SIGTERM reaches every rank's handler
          containers:
            - name: launcher
              image: bytesched-train
              # The operator writes the hostfile. With no -np, each slot gets a rank.
              command: [bytesched, run, --hostfile, /etc/mpi/hostfile, python, examples/digits.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: bytesched-train
              command: [/usr/sbin/sshd, -De]
              readinessProbe:
                tcpSocket: {port: 22}
              resources:
                limits: {nvidia.com/gpu: 1}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm} # the default 64 MiB is too little for NCCL
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
