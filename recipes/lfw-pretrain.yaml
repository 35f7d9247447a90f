# lfw-fast's network on LFW's other people, for lfw-transfer to start from.
# Expected: about 48% of 576 people, on validation
# Data: facecli data get lfw
# Run: facecli init lfw-pretrain --recipe lfw-pretrain --data lfw && cd lfw-pretrain && dvc repro
preprocess:
  exclude: [
    Alejandro_Toledo, Alvaro_Uribe, Andre_Agassi, Ariel_Sharon, Arnold_Schwarzenegger,
    Colin_Powell, David_Beckham, Donald_Rumsfeld, George_W_Bush, Gerhard_Schroeder,
    Gloria_Macapagal_Arroyo, Guillermo_Coria, Hans_Blix, Hugo_Chavez, Jacques_Chirac,
    Jean_Chretien, Jennifer_Capriati, John_Ashcroft, John_Negroponte, Junichiro_Koizumi,
    Kofi_Annan, Laura_Bush, Lleyton_Hewitt, Luiz_Inacio_Lula_da_Silva, Megawati_Sukarnoputri,
    Nestor_Kirchner, Recep_Tayyip_Erdogan, Roh_Moo-hyun, Serena_Williams, Silvio_Berlusconi,
    Tom_Ridge, Tony_Blair, Vicente_Fox, Vladimir_Putin
  ]
  min_per_class: 4
  crop: [0.244, 0.244, 0.756, 0.756] # rows and columns 61 to 188 of 250
  size: 64
  validation: 0.1
  test: 0
  near_duplicates: resized
models:
  net:
    size: 48
    layers:
      - {conv: 32, batch_norm: true}
      - {pool: 2}
      - {conv: 48, batch_norm: true}
      - {pool: 2}
      - residual: [{conv: 48, batch_norm: true}, {conv: 48, batch_norm: true}]
      - {conv: 96, batch_norm: true}
      - {pool: 2}
      - residual: [{conv: 96, batch_norm: true}, {conv: 96, batch_norm: true}]
      - {conv: 192, batch_norm: true}
      - {dropout: 0.2}
      - {dense: 256, batch_norm: true}
    augment:
      {flip: true, rotate: 10, zoom: 0.1, shift: 0.08, brightness: 0.1, contrast: 0.2, cutout: 0.25}
    epochs: 20
    batch_size: 128
    optimizer: muon
    learning_rate: 0.01
    weight_decay: 0.1
    schedule: linear
    label_smoothing: 0.1
    keep: last
