"""Write weights in a form that leaves taskzoo.

examples:
  taskzoo-export weights=FILE output=model.safetensors   read back by weights=; embed=true adds a generator
  taskzoo-export weights=FILE output=model.onnx          checked against PyTorch in ONNX Runtime
  taskzoo-export weights=FILE output=model.pth           in the layout of the network's authors (SwinIR)
  taskzoo-export weights=FILE output=DIR format=NAME     as another library's folder; see the task's page
"""

from taskzoo.cli.command import run_command


def main() -> None:
    run_command("export", __doc__, "taskzoo.commands.export:export")


if __name__ == "__main__":
    main()
