# The data sets of `facecli data get`. A restricted one has `access_instructions` instead of `files`.
mnist:
  description: 70,000 handwritten digits
  credit: LeCun, Cortes and Burges
  recipe: mnist-fast
  files:
    train-images-idx3-ubyte.gz:
      url: https://storage.googleapis.com/cvdf-datasets/mnist/train-images-idx3-ubyte.gz
      sha256: 440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609
    train-labels-idx1-ubyte.gz:
      url: https://storage.googleapis.com/cvdf-datasets/mnist/train-labels-idx1-ubyte.gz
      sha256: 3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c
    t10k-images-idx3-ubyte.gz:
      url: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-images-idx3-ubyte.gz
      sha256: 8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6
    t10k-labels-idx1-ubyte.gz:
      url: https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz
      sha256: f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6
cifar10:
  description: 60,000 32x32 images in 10 classes
  credit: Krizhevsky
  recipe: cifar10-fast
  files:
    cifar-10-python.tar.gz:
      url: https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
      sha256: 6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce
cifar100:
  description: 60,000 32x32 images in 100 classes
  credit: Krizhevsky
  recipe: cifar100
  files:
    cifar-100-python.tar.gz:
      url: https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz
      sha256: 85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7
lfw:
  description: Labeled Faces in the Wild, funneled
  credit: Huang, Ramesh, Berg and Learned-Miller
  recipe: lfw-64
  files:
    lfw-funneled.tgz: # scikit-learn's copy
      url: https://ndownloader.figshare.com/files/5976015
      sha256: b47c8422c8cded889dc5a13418c4bc2abbda121092b3533a83306f90d900100a
catsdogs:
  description: 25,000 cats and dogs, Microsoft's copy of Kaggle's
  credit: Elson, Douceur, Howell and Saul
  recipe: catsdogs
  files:
    kagglecatsanddogs_5340.zip:
      url: https://download.microsoft.com/download/3/E/1/3E1C3F21-ECDB-4869-8368-6DEBA77B919F/kagglecatsanddogs_5340.zip
      sha256: b7974bd00a84a99921f36ee4403f089853777b5ae8d151c76a86e64900334af9
voc2007-test:
  description: Pascal VOC 2007's test images, which the VOC study uses
  credit: &voc Everingham, Van Gool, Williams, Winn and Zisserman
  recipe: voc-128
  files:
    VOCtest_06-Nov-2007.tar:
      url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
      sha256: 6836888e2e01dca84577a849d339fa4f73e1e4f135d312430c4856b5609b4892
voc2007-trainval:
  description: Pascal VOC 2007's training and validation images
  credit: *voc
  recipe: voc-128
  files:
    VOCtrainval_06-Nov-2007.tar:
      url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
      sha256: 7d8cd951101b0957ddfd7a530bdc8a94f06121cfc1e511bb5937e973020c7508
casia:
  description: CASIA-WebFace, 10,575 people
  credit: Yi, Lei, Liao and Li
  recipe: casia-64
  access_instructions: >-
    request access at http://www.cbsr.ia.ac.cn/english/CASIA-WebFace-Database.html, then pass the
    directory or archive to `facecli init --data`
facescrub:
  description: FaceScrub, 530 actors, as lists of URLs
  credit: Ng and Winkler
  recipe: facescrub-mlp
  access_instructions: >-
    request the lists at http://vintage.winklerbros.net/facescrub.html, then run
    `facecli data get facescrub_actors.txt facescrub_actresses.txt`
