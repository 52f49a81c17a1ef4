# The same as a job. Run last_layers.py first: it writes resnet.pt.
model:
  build: {_target_: last_layers.ResNet}
  checkpoint: resnet.pt
data:
  build: {_target_: last_layers.digits}
gradient:
  params: [layer4, fc]
output:
  extra: [output, input_gradient]
